"""The rules that choose the decision layer, the method, learning rates and epochs from the data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from finetune.training.config import TrainConfig

FEW_ROWS = 2000
FEW_ROWS_PER_LABEL = 16
_MIN_ROWS_PER_LABEL_TO_PROBE = 6
_REFERENCE_HIDDEN_SIZE = 576  # at which the decoder's rates were measured; Adam's best rate falls with width
_TUNING_ARGUMENTS = ("learning_rate", "num_train_epochs", "max_steps")


@dataclass(frozen=True)
class TaskProfile:
    row_count: int
    label_count: int
    is_lexical: bool
    """The labels can be read off the wording, so few layers and a high learning rate suffice."""
    is_single_choice: bool
    is_structured: bool
    """Most inputs are JSON objects."""
    has_replies: bool
    is_encoder: bool
    is_truncated_encoder: bool
    hidden_size: int
    feature_count: int


@dataclass(frozen=True)
class Hyperparameters:
    method: str
    may_stay_frozen: bool
    """Keep the frozen model unless tuning beats it on the validation rows."""
    batch_size: int
    """Rows in one optimizer step, over all processes."""
    epoch_count: int
    learning_rate: float
    head_learning_rate: float
    token_dropout: float
    use_cosine_loss: bool


def select_hyperparameters(config: TrainConfig, task: TaskProfile) -> Hyperparameters:
    """Choose values for `task`. The user's Trainer arguments are applied over them later."""
    has_few_rows = task.row_count < FEW_ROWS
    learns_wording = (task.is_lexical or task.is_encoder) and not task.has_replies
    requests_tuning = any(name in config.trainer for name in _TUNING_ARGUMENTS)
    method = config.method
    if method == "auto":
        # Tuning an encoder did not beat its frozen features on few rows, nor the field features on JSON states.
        has_too_few_rows = task.row_count < FEW_ROWS_PER_LABEL * task.label_count or (
            task.is_structured and has_few_rows
        )
        if task.is_truncated_encoder and not config.bits:
            method = "full"
        else:
            method = "head" if task.is_encoder and has_too_few_rows and not requests_tuning else "lora"
    if task.is_encoder:
        batch_size = 16 if has_few_rows else 32
        target_steps, max_epochs = 1500, 10
        if method == "lora":
            learning_rate = 2e-3 if has_few_rows else 1e-3
        else:
            learning_rate = 4e-4 if task.is_truncated_encoder else 1e-4
        learning_rate *= min(1, 384 / task.hidden_size)
    else:
        batch_size = 32 if task.is_lexical and task.row_count >= 500 else 16 if task.row_count >= 100 else 8
        target_steps = 1200 if task.is_lexical else 600
        max_epochs = 4 if task.has_replies or (not task.is_lexical and task.row_count >= 200) else 10
        if method != "lora":
            learning_rate = 2e-4 if task.is_lexical else 5e-5
        elif task.is_lexical:
            learning_rate = 3e-3 if has_few_rows and learns_wording else 2e-3
        else:
            learning_rate = 7e-4
        learning_rate *= min(1, _REFERENCE_HIDDEN_SIZE / task.hidden_size)
    steps_per_epoch = math.ceil(task.row_count / batch_size) or 1
    min_epochs = 2 if task.row_count < 50_000 else 1
    # Adam moves every weight at once, so with few labels to share the gradient a head's logits move fast.
    head_rate = min(1.3, max(0.2, 0.02 * task.label_count)) / task.feature_count * (0.5 if has_few_rows else 1)
    if task.is_encoder and not task.is_truncated_encoder and not has_few_rows:
        head_rate /= 8  # its head starts close to the optimum
    return Hyperparameters(
        method=method,
        may_stay_frozen=task.is_encoder and config.method == "auto" and not requests_tuning,
        batch_size=batch_size,
        epoch_count=min(max(round(target_steps / steps_per_epoch), min_epochs), max_epochs),
        learning_rate=learning_rate,
        head_learning_rate=head_rate if config.head_learning_rate is None else config.head_learning_rate,
        token_dropout=0.05 if learns_wording else 0.0,
        use_cosine_loss=learns_wording and task.is_single_choice and (has_few_rows or task.is_encoder),
    )


def is_lexical_task(accuracy: float, probed_labels: Sequence[int], all_labels: Sequence[int]) -> bool:
    """Classify a task from a probe's `accuracy`, the labels that it saw, and those of all the training rows."""
    if len(all_labels) < _MIN_ROWS_PER_LABEL_TO_PROBE * len(set(all_labels)):
        return True  # too few rows to learn any reasoning from
    counts = Counter(probed_labels)
    majority_rate = max(counts.values()) / len(probed_labels)
    is_sparse = len(probed_labels) < FEW_ROWS_PER_LABEL * len(counts)  # then a probe underestimates accuracy
    return 1 - accuracy <= 0.5 * (1 - majority_rate) or (is_sparse and accuracy >= 3 * majority_rate)


def find_lowest_adequate_layer(accuracy_by_layer: dict[int, float], row_count: int) -> int:
    """Return the lowest layer within two standard errors of the best. Each layer less saves time on every request."""
    best = max(accuracy_by_layer.values())
    min_accuracy = best - 2 * math.sqrt(best * (1 - best) / row_count)
    return min(layer for layer, accuracy in accuracy_by_layer.items() if accuracy >= min_accuracy)


def select_tuning_layer(
    probed_layer: int, top_probed_layer: int, layer_count: int, row_count: int, is_lexical: bool
) -> int:
    """Tuning gains more from depth than probes show, most of all with few rows or on a reasoning task."""
    if not is_lexical:
        return top_probed_layer
    return max(probed_layer, math.ceil(layer_count * (1 / 5 if row_count >= FEW_ROWS else 4 / 15)))
