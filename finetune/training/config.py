"""The options of a training run. Flags and the YAML files in `configs/` fill the same fields."""

from dataclasses import dataclass, field, fields
from typing import Any

from finetune.data.options import CheckConfig
from finetune.errors import InputError
from finetune.utils.options import declare_option


@dataclass
class TrainConfig(CheckConfig):
    """The arguments of `finetune.train`. `finetune train --help` describes each."""

    output_dir: str = declare_option("", "the directory for the checkpoint")
    overwrite_output_dir: bool = declare_option(False, "replace an earlier run in that directory")
    model_name_or_path: str = declare_option(
        "auto", "an encoder or a causal language model; auto chooses from the rows"
    )
    model_revision: str | None = declare_option(None, "its branch, tag or commit on the Hub")
    init_from: str | None = declare_option(None, "a checkpoint to continue from, with corrected rows or new labels")
    method: str = declare_option("auto", "what is trained beside the head", "auto", "lora", "head", "full")
    decision_layer: str | int = declare_option("auto", "the layer that the head reads, counted from 1")
    head: str = declare_option(
        "pooled", "pooled learns faster; token exports to the decision pipeline", "pooled", "token"
    )
    word_scores: bool = declare_option(True, "add TF-IDF logits to a pooled head's, if they lower the validation loss")
    out_of_scope: bool = declare_option(True, "abstain on input that is unlike the training rows")
    min_precision: float | None = declare_option(
        None, "abstain as needed to certify this accuracy on the other answers"
    )
    lora_rank: int = declare_option(16, "the rank of the adapters")
    quantize_bits: str = declare_option("none", "quantize the base model, for QLoRA", "none", "4", "8")
    head_learning_rate: float | None = declare_option(None, "by default chosen from the data")
    reply_weight: float = declare_option(1.0, "the weight of the reply loss; 0 trains no replies")
    held_out_share: float | None = declare_option(None, "the fraction of rows kept out of training, for validation")
    calibration_share: float = declare_option(0.25, "the fraction of rows that certify guarantees, if there are any")
    max_length: int | None = declare_option(None, "in tokens; by default the model's context length")
    truncate: bool = declare_option(False, "cut the middle out of a prompt that is too long, here and at inference")
    warmup_ratio: float | None = declare_option(None, "the fraction of steps over which the learning rate rises")
    trainer: dict[str, Any] = field(default_factory=dict)
    """Any of transformers' `TrainingArguments`. Each replaces the value that would be chosen from the data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.quantize_bits = str(self.quantize_bits).lower()
        self.decision_layer = str(self.decision_layer).lower()
        self.model_name_or_path = str(self.model_name_or_path)
        if not self.output_dir:
            raise InputError("--output_dir is missing. Pass the directory for the checkpoint.")
        for item in fields(self):
            if choices := item.metadata.get("choices"):
                self._check_option(item.name, getattr(self, item.name) in choices, f"one of {', '.join(choices)}")
        is_layer = self.decision_layer == "auto" or (self.decision_layer.isdecimal() and int(self.decision_layer) > 0)
        self._check_option("decision_layer", is_layer, "auto, or a layer counted from 1")
        self._check_option("method", not (self.method == "full" and self.bits), "lora or head with --quantize_bits")
        self._check_option("lora_rank", self.lora_rank >= 1, "at least 1")
        self._check_option("max_length", self.max_length is None or self.max_length >= 16, "at least 16")
        self._check_option("reply_weight", self.reply_weight >= 0, "0 or more")
        self._check_option("head_learning_rate", (self.head_learning_rate or 0) >= 0, "0 or more")
        self._check_option("warmup_ratio", 0 <= (self.warmup_ratio or 0) <= 1, "from 0 to 1")
        self._check_option("held_out_share", 0 <= (self.held_out_share or 0) <= 0.4, "from 0 to 0.4")
        self._check_option("calibration_share", 0 <= self.calibration_share <= 0.5, "from 0 to 0.5")
        is_fraction = self.min_precision is None or 0 < self.min_precision < 1
        self._check_option("min_precision", is_fraction, "above 0 and below 1, such as 0.95")
        if self.warmup_ratio is not None and "warmup_steps" in self.trainer:
            raise InputError("pass --warmup_ratio or --warmup_steps, not both.")
        if self.init_from:
            self._check_continuation_options()

    def _check_option(self, name: str, is_valid: bool, allowed: str) -> None:
        if not is_valid:
            raise InputError(f"--{name} must be {allowed}, got {getattr(self, name)!r}.")

    def _check_continuation_options(self) -> None:
        fixed = ("method", "decision_layer", "head", "lora_rank", "quantize_bits", "max_length", "head_learning_rate")
        changed = [
            item.name for item in fields(self) if item.name in fixed and getattr(self, item.name) != item.default
        ]
        changed += self.trainer.keys() & {"learning_rate", "num_train_epochs", "max_steps"}
        if changed:
            raise InputError(
                f"--init_from keeps the checkpoint's layers and refits its head. Leave out --{changed[0]}."
            )

    @property
    def bits(self) -> int | None:
        return None if self.quantize_bits == "none" else int(self.quantize_bits)

    @property
    def requested_layer(self) -> int | None:
        return None if self.decision_layer == "auto" else int(self.decision_layer)

    @property
    def lora_alpha(self) -> float:
        return 2.0 * self.lora_rank
