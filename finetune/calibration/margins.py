"""Measuring the margin of each reduced precision."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from finetune.checkpoint.format import Checkpoint, format_margin_key
from finetune.inference.engines.base import FULL_PRECISION
from finetune.inference.scorer import Scorer
from finetune.stats.quantization_margin import MIN_ROWS, QuantizationMargin, count_computed_tokens, measure_margin
from finetune.stats.thresholds import DecisionPolicy, ModelScores
from finetune.text.tokenization import Prompt

logger = logging.getLogger(__name__)

_MAX_ROWS = 400
_MAX_TOKENS = 15_000
_MIN_ROWS_FOR_SLOW_PRECISION = 10
_CHEAP_FLOP_COUNT = 3e11  # a few seconds of one core


def sample_prompts(prompts: Sequence[Prompt], min_count: int, max_count: int, max_tokens: int) -> list[int]:
    """Return random indices: up to `max_count` that fit in about `max_tokens`, and at least `min_count`."""
    order = np.random.default_rng(0).permutation(len(prompts))[: max(min_count, max_count)].tolist()
    instructions = set()
    token_count = 0
    for count, index in enumerate(order):
        prompt = prompts[index]
        token_count += len(prompt.input_ids) + (0 if prompt.instruction in instructions else len(prompt.instruction))
        instructions.add(prompt.instruction)
        if token_count > max_tokens and count >= min_count:
            return order[:count]
    return order


def measure_margins(
    checkpoint: Checkpoint,
    scorer: Scorer,
    policy: DecisionPolicy,
    prompts: Sequence[Prompt],
    get_exact_scores: Callable[[list[int]], ModelScores],
    measure_all: bool,
) -> dict[str, QuantizationMargin]:
    """Measure the precisions that are faster on this device. The others need `measure_all`, unless they are cheap."""
    engine = scorer.engine
    full_sample = sample_prompts(prompts, MIN_ROWS, _MAX_ROWS, _MAX_TOKENS)
    short_sample = min(
        full_sample, sample_prompts(prompts, _MIN_ROWS_FOR_SLOW_PRECISION, _MAX_ROWS, 2 * _MAX_TOKENS), key=len
    )
    is_encoder = checkpoint.prompt_format.is_encoder
    margins = {}
    for precision in engine.precision_configs:
        is_faster = precision.name in engine.costs
        if precision == FULL_PRECISION or (precision.name == "bf16" and not is_faster):
            continue
        indices = full_sample if is_faster else short_sample
        sample = [prompts[index] for index in indices]
        is_cheap = not is_encoder and _estimate_flop_count(checkpoint, sample) < _CHEAP_FLOP_COUNT
        if not (is_faster or measure_all or is_cheap):
            continue
        exact = get_exact_scores(indices)
        engine.prepare_weights(precision)
        try:
            margin = measure_margin(sample, scorer.compute_scores(sample, precision), exact, policy)
            margins[format_margin_key(engine.device_type, precision.name)] = margin
        except (RuntimeError, ValueError, ImportError) as error:  # a missing kernel or memory must not lose the model
            logger.warning("The precision %s was not measured, since it does not run here: %s", precision.name, error)
    return margins


def _estimate_flop_count(checkpoint: Checkpoint, prompts: Sequence[Prompt]) -> float:
    layer_parameter_count = 12 * checkpoint.hidden_size**2
    return 2 * layer_parameter_count * checkpoint.architecture.decision_layer * count_computed_tokens(prompts)
