"""`TrainingArguments` for a run: the user's values, and the selected hyperparameters for the rest."""

import json
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import psutil
import torch
from transformers import TrainingArguments

from finetune.checkpoint.base_model import BaseModelReference
from finetune.checkpoint.format import Checkpoint
from finetune.errors import InputError, suggest_match
from finetune.model.decision_model import DecisionModel
from finetune.model.device import DevicePrecisions, has_fast_bf16
from finetune.model.packing import Example
from finetune.model.transformers_internals import disable_data_parallel
from finetune.training.config import TrainConfig
from finetune.training.hyperparameters import Hyperparameters
from finetune.training.loggers import check_loggers

logger = logging.getLogger(__name__)

# These assume a model that is a plain transformers one, or batches that are plain tensors.
_UNSUPPORTED_ARGUMENTS = (
    "auto_find_batch_size",
    "deepspeed",
    "fsdp",
    "include_num_input_tokens_seen",
    "neftune_noise_alpha",
    "optim_target_modules",
    "parallelism_config",
    "torch_compile",
    "use_liger_kernel",
)
# The trainer behaves as the first value says, and the others are spellings of it.
_FIXED_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "metric_for_best_model": ("eval_loss", "loss", None),
    "greater_is_better": (False, None),
    "remove_unused_columns": (False,),
    "train_sampling_strategy": ("random",),
    "dataloader_pin_memory": (False,),
    "ddp_broadcast_buffers": (False, None),
    "label_names": (None,),
}
# A resumed run takes the new value of these. It restores the others from the saved step, or depends on them.
_MAY_CHANGE_ON_RESUME = re.compile(
    r"(log|save|hub|dataloader|ddp|eval|per_device_eval)(ging)?_.*|max_steps|num_train_epochs|disable_tqdm|report_to|"
    r"run_name|use_cpu|activation_checkpointing|load_best_model_at_end|resume_from_checkpoint|local_rank|push_to_hub"
)
_RESUME_OPTIONS = "method head decision_layer lora_rank quantize_bits head_learning_rate reply_weight warmup_ratio"
_ACTIVATION_BYTES_PER_UNIT = 45  # kept for the backward pass, for each token, layer and unit of hidden size
_MEMORY_FRACTION = 0.4


def validate_user_arguments(config: TrainConfig) -> dict[str, Any]:
    """Return the user's Trainer arguments, checked and adapted to this machine."""
    known_names = [field.name for field in fields(TrainingArguments)]
    for name, value in config.trainer.items():
        if name not in known_names:
            raise InputError(f"there is no option {name}.{suggest_match(name, known_names)}")
        if name in _UNSUPPORTED_ARGUMENTS and value:
            raise InputError(f"--{name} does not work with a decision head. Leave it out.")
        if name in _FIXED_ARGUMENTS and value not in _FIXED_ARGUMENTS[name]:
            raise InputError(f"--{name} must be {_FIXED_ARGUMENTS[name][0]} or left out, got {value!r}.")
    values = {name: value for name, value in config.trainer.items() if name not in _FIXED_ARGUMENTS}
    values.pop("resume_from_checkpoint", None)
    values.pop("push_to_hub", None)  # `HubUploader` uploads in place of the Trainer
    check_loggers(values.get("report_to"))
    for name in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "learning_rate"):
        if not values.get(name, 1) > 0:
            raise InputError(f"--{name} must be above 0, got {values[name]}.")
    if config.warmup_ratio is not None:
        values["warmup_steps"] = min(config.warmup_ratio, 1 - 1e-9)  # transformers reads 1.0 as one step
    if values.setdefault("use_cpu", not torch.cuda.is_available()) and values.pop("fp16", False):
        logger.warning("--fp16 needs a GPU. Training in this processor's fastest format instead.")
    return values


def collect_resume_options(config: TrainConfig) -> dict[str, Any]:
    """Return the options that a resumed run must repeat, as JSON values."""
    options = {name: getattr(config, name) for name in _RESUME_OPTIONS.split()}
    options |= {name: value for name, value in config.trainer.items() if not _MAY_CHANGE_ON_RESUME.fullmatch(name)}
    return dict(json.loads(json.dumps(options, default=str)))


def check_resumable(saved: Checkpoint, base: BaseModelReference, record: dict[str, Any]) -> None:
    prefix = f"Cannot resume from {saved.folder}:"
    restart = "start again with --overwrite_output_dir True."
    if "resume_options" not in saved.training:
        raise InputError(
            f"{prefix} release 0.3.0 or earlier saved it, without the options that it was started with. "
            f"Finish it with that release, or {restart}"
        )
    if saved.base.fingerprint != base.fingerprint:
        raise InputError(f"{prefix} its base model is {saved.base.name_or_path}. Resume with the same model.")
    saved_options = saved.training["resume_options"]
    options = record["resume_options"]
    for name in sorted(saved_options.keys() | options.keys()):
        if saved_options.get(name) != options.get(name):
            raise InputError(
                f"{prefix} --{name} is {options.get(name)!r}, but the saved step has {saved_options.get(name)!r}. "
                f"Resume with the same options, or {restart}"
            )
    if saved.training["data_digest"] != record["data_digest"]:
        raise InputError(f"{prefix} the rows, labels or splits differ. Resume with the same data and options.")


def build_arguments(config: TrainConfig, values: dict[str, Any]) -> TrainingArguments:
    defaults = {"report_to": "none", "disable_tqdm": False}
    overrides = {
        "output_dir": config.output_dir,
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "ddp_broadcast_buffers": False,
        # `DecisionTrainer` does both itself. The Trainer's rotation deletes any directory named checkpoint-*.
        "load_best_model_at_end": False,
        "save_total_limit": None,
        "logging_nan_inf_filter": False,  # it would log a NaN loss as 0, and synchronize with the GPU at each step
    }
    try:
        arguments = TrainingArguments(**{**defaults, **values, **overrides})
    except (ValueError, RuntimeError) as error:
        raise InputError(f"the training options do not fit together: {error}") from None
    disable_data_parallel(arguments)
    return arguments


def select_dtype(user_arguments: dict[str, Any], device: torch.device, hidden_size: int) -> torch.dtype:
    if device.type == "cuda" and (
        user_arguments.get("fp16") or not ("bf16" in user_arguments or has_fast_bf16(device))
    ):
        return torch.float16
    if "bf16" in user_arguments:
        return torch.bfloat16 if user_arguments["bf16"] else torch.float32
    return DevicePrecisions(device, hidden_size).fast_float


def resolve_trainer_arguments(
    hyperparameters: Hyperparameters,
    user_arguments: dict[str, Any],
    model: DecisionModel,
    examples: Sequence[Example],
    process_count: int,
    has_validation: bool,
) -> dict[str, Any]:
    accumulation = user_arguments.get("gradient_accumulation_steps", 1) * process_count
    batch_size = user_arguments.get("per_device_train_batch_size", max(1, hyperparameters.batch_size // accumulation))
    steps_per_epoch = math.ceil(len(examples) / (batch_size * accumulation))
    step_count = user_arguments.get("max_steps", 0)
    if step_count <= 0:
        step_count = steps_per_epoch * user_arguments.get("num_train_epochs", hyperparameters.epoch_count)
    interval = max(steps_per_epoch, math.ceil(step_count / 10))
    max_length = max(len(example.prompt) + len(example.reply) for example in examples)
    selected = {
        "per_device_train_batch_size": batch_size,
        "num_train_epochs": hyperparameters.epoch_count,
        "learning_rate": hyperparameters.learning_rate,
        "warmup_steps": 0.06,
        "label_smoothing_factor": 0.1,
        "optim": "adamw_torch_fused",
        "logging_steps": max(1, round(step_count / 100)),
        "eval_strategy": "steps",
        "eval_steps": interval,
        "save_strategy": "steps",
        "save_steps": interval,
        # A batch with no reply leaves the upper layers without gradients.
        "ddp_find_unused_parameters": any(example.reply for example in examples),
        # The longest row cannot be split into micro-batches.
        "activation_checkpointing": max_length * _get_token_bytes(model) > _get_memory_budget(model.device),
    }
    return selected | user_arguments | ({} if has_validation else {"eval_strategy": "no"})


def select_shareable_arguments(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out the Hub token and repository, and values that are not plain JSON."""
    return {
        name: value
        for name, value in values.items()
        if not name.startswith("hub_") and isinstance(value, str | int | float | bool)
    }


def requests_saved_steps(user_arguments: dict[str, Any]) -> bool:
    return any(name.startswith("save_") for name in user_arguments)


def get_save_total_limit(user_arguments: dict[str, Any]) -> int | None:
    return user_arguments.get("save_total_limit", None if requests_saved_steps(user_arguments) else 1)


def compute_token_budget(model: DecisionModel) -> int:
    """Return the number of tokens in one backward pass."""
    memory = _get_memory_budget(model.device) if model.device.type == "cuda" else 600e6
    budget = int(min(max(memory / _get_token_bytes(model), 256), 32_768))
    is_padded_encoder = model.is_encoder and not model.is_unpadded and model.device.type == "cpu"
    return min(budget, 256) if is_padded_encoder else budget  # micro-batches of similar lengths have little padding


def _get_token_bytes(model: DecisionModel) -> int:
    return _ACTIVATION_BYTES_PER_UNIT * model.hidden_size * len(model.layers)


def _get_memory_budget(device: torch.device) -> float:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return float(_MEMORY_FRACTION * free)
