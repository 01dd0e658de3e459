"""The CUDA engine's self-check at load: it must reproduce the transformers engine, or that engine is used."""

import gc
import logging
from collections.abc import Callable

import numpy as np
import torch

from finetune.checkpoint.format import Checkpoint
from finetune.inference.engines.base import FULL_PRECISION, PRECISION_CONFIGS, Engine, PrecisionConfig
from finetune.text.tokenization import Prompt

logger = logging.getLogger(__name__)

# The reference runs in 16 bits, so that it fits wherever the engine does. A wrong kernel gives an error near 1.
_RELATIVE_TOLERANCE = 0.1
_ABSOLUTE_TOLERANCE = 0.01
_INSTRUCTION = "Read the request and decide which label applies to it."
_INPUTS = (
    "Yes.",
    "Please cancel the order that I placed on Monday.",
    "Please cancel my card, since I lost it on the train this morning and cannot find it.",
    "The parcel arrived late, one item was missing, and nobody has answered my two messages. What happens now? " * 8,
)


def load_checked_engine(
    checkpoint: Checkpoint, create_engine: Callable[[], Engine], create_reference: Callable[[], Engine]
) -> Engine | None:
    """Return `create_engine()` if its outputs match those of `create_reference()`. Otherwise log why and return None.

    The reference is freed before the engine loads, so that the two need not fit in memory together.
    """
    prompts = _create_prompts(checkpoint)
    reference = create_reference()
    expected = reference.compute_head_logits(prompts, _select_float_precision(reference), ())
    del reference
    _release_memory()
    try:
        return _check_engine(create_engine(), prompts, expected, checkpoint.protocol.logit_count)
    except Exception as error:  # Any failure of the faster engine has the same remedy.
        logger.warning("The CUDA engine failed its self-check, so the slower transformers engine is used: %s", error)
    _release_memory()
    return None


def _check_engine(engine: Engine, prompts: list[Prompt], expected: np.ndarray, logit_count: int) -> Engine:
    parts = {"logits": slice(logit_count), "pooled features": slice(logit_count, None)}
    for precision in dict.fromkeys((FULL_PRECISION, _select_float_precision(engine))):
        for cache_state in ("cold", "warm"):
            actual = engine.compute_head_logits(prompts, precision, ())
            for name, columns in parts.items():
                error = np.sqrt(np.square(actual - expected)[:, columns].mean())
                tolerance = _RELATIVE_TOLERANCE * expected[:, columns].std() + _ABSOLUTE_TOLERANCE
                if not error <= tolerance:
                    raise RuntimeError(
                        f"at precision {precision.name} with a {cache_state} cache, the RMS error of the {name} is "
                        f"{error:.3g}, above {tolerance:.3g}"
                    )
    engine.clear_cache()
    if engine.prefix_cache is not None:
        engine.prefix_cache.hits = engine.prefix_cache.misses = 0
    return engine


def _select_float_precision(engine: Engine) -> PrecisionConfig:
    return PRECISION_CONFIGS["bf16"] if "bf16" in engine.costs else FULL_PRECISION


def _create_prompts(checkpoint: Checkpoint) -> list[Prompt]:
    """Prompts of different lengths, with and without a shared instruction and a shared start of the input."""
    prompt_format = checkpoint.prompt_format
    instruction, *inputs = (
        token_ids[: prompt_format.max_length // 3]
        for token_ids in checkpoint.create_renderer().encode([_INSTRUCTION, *_INPUTS])
    )
    return [
        Prompt(
            tuple(prompt_format.prefix_ids), instruction_ids, (*input_ids, prompt_format.eos), prompt_format.decision
        )
        for instruction_ids in (instruction, ())
        for input_ids in inputs
    ]


def _release_memory() -> None:
    gc.collect()  # A transformers model has reference cycles.
    torch.cuda.empty_cache()
