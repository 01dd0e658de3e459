"""The engine interface that `Decider` uses, and the precision configs. This module does not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune.text.tokenization import Prompt, TokenIds

if TYPE_CHECKING:
    from finetune.inference.runtime.prefix_cache import KVBlock, PrefixCache

_QUANTIZED_PRECISIONS = ("int8", "nf4")


@dataclass(frozen=True)
class PrecisionConfig:
    """The precision of each token role. It never depends on the contents of the cache.

    A precision is `full`, `bf16`, `int8`, `nf4` or `float`, which is the device's fastest unquantized format.
    """

    name: str
    """Configs with the same name give the same label logits, and so share a quantization margin."""
    prompt: str
    """The precision of the instruction and the input."""
    decision: str
    reply: str

    @property
    def prefix(self) -> str:
        """The precision of the template prefix, whose outlier activations are never quantized."""
        return "float" if self.decision in _QUANTIZED_PRECISIONS else self.decision

    @property
    def saves_memory(self) -> bool:
        """Whether only quantized weights stay in memory."""
        return self.reply in _QUANTIZED_PRECISIONS


FULL_PRECISION = PrecisionConfig("full", "full", "full", "full")
PRECISION_CONFIGS = {
    config.name: config
    for config in (
        FULL_PRECISION,
        PrecisionConfig("bf16", "bf16", "bf16", "bf16"),
        PrecisionConfig("int8-prefill", "int8", "float", "float"),
        PrecisionConfig("nf4-prefill", "nf4", "float", "float"),
        PrecisionConfig("int8", "int8", "int8", "int8"),
        PrecisionConfig("nf4", "nf4", "nf4", "nf4"),
    )
}


@dataclass(eq=False)
class PrefillState:
    """What an engine retains from a prompt's decision, so that decoding does not recompute it."""

    blocks: dict[int, KVBlock] = field(default_factory=dict)
    """Keys, values and hidden states of the prompt, keyed by the first layer of the range that computed them."""


@dataclass(eq=False)
class GenerationState:
    """Decoding state of one reply."""

    prompt: Prompt
    token_ids: list[int]
    """The tokens after the decision token."""
    remaining_token_count: int
    """Tokens left before `max_new_tokens` or the context length is reached. Set to 0 after EOS."""
    prefill_state: PrefillState = field(default_factory=PrefillState)
    computed_token_count: int = 0
    """How many of `token_ids` are in `kv_cache`."""
    kv_cache: Any = None
    """Specific to the engine. None before the first decoding step."""


class Engine(ABC):
    """Runs a checkpoint's model. All methods are thread-safe."""

    precision_configs: Sequence[PrecisionConfig] = (FULL_PRECISION,)
    """The supported precision configs."""
    costs: dict[str, float]
    """Time relative to full precision, for each precision config that is faster on this device."""
    prefix_cache: PrefixCache | None = None
    device_type = "cpu"
    """Quantization margins are stored by device type."""

    @abstractmethod
    def compute_head_logits(
        self, prompts: Sequence[Prompt], precision: PrecisionConfig, states: Sequence[PrefillState]
    ) -> np.ndarray:
        """Return the head's outputs [prompts, columns]: the label logits, then the out-of-scope detector's features.

        Args:
            prompts: The rendered prompts.
            precision: One of the supported precision configs.
            states: If replies may follow, an empty `PrefillState` for each prompt, which the engine fills.
        """

    @abstractmethod
    def compute_next_token_logits(
        self, generations: Sequence[GenerationState], precision: PrecisionConfig
    ) -> Iterable[np.ndarray]:
        """Return the vocabulary logits of the next token of each generation, and update its KV cache."""

    def measure_activation_scales(self, prompts: Sequence[Prompt]) -> dict[str, np.ndarray]:
        """Measure, adopt and return the SmoothQuant scales on `prompts`. Empty if the engine does not use them."""
        return {}

    def has_cached(self, instruction: TokenIds, precision: PrecisionConfig) -> bool:
        """Return whether `instruction` needs no computation below the decision layer."""
        return False

    def prepare_weights(self, precision: PrecisionConfig) -> None:  # noqa: B027
        """Declare the precision config of the following requests, so that other weights can be released."""

    def clear_cache(self) -> None:  # noqa: B027
        """Empty the prefix cache."""
