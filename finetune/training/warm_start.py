"""`--init_from`: continuing from a checkpoint. Its layers are kept, and its head is refitted near its old weights."""

import logging
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from finetune.checkpoint.format import WEIGHTS, Checkpoint
from finetune.errors import InputError
from finetune.model.decision_model import DecisionModel
from finetune.model.heads import Head, create_head
from finetune.model.weights import load_trained_layers
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row, Target
from finetune.stats.out_of_scope import OutOfScopeDetector
from finetune.stats.targets import TargetTable
from finetune.stats.tfidf import TfidfClassifier

logger = logging.getLogger(__name__)

_REPLAY_ROWS_PER_CLASS = 20
_MAX_REPLAY_ROWS = 4000


def map_previous_columns(previous: Protocol, protocol: Protocol) -> list[int]:
    """Return the new column of each of the previous head's logits."""
    columns = []
    for name, old_question in previous.questions.items():
        question = protocol.questions.get(name)
        if question is None or question.type != old_question.type or set(old_question.labels) - set(question.labels):
            raise InputError(
                f"--init_from: the question {name!r} must keep its type and all its labels. Train anew to remove one."
            )
        columns += [protocol.slices[name].start + question.labels.index(label) for label in old_question.labels]
    return columns


def restore_previous_model(model: DecisionModel, previous: Checkpoint, protocol: Protocol) -> None:
    """Load the previous layers and head into `model`. A new label starts with zero weights."""
    weights = load_file(previous.get_file_path(WEIGHTS))
    model.decision_layer = previous.architecture.decision_layer
    if not previous.architecture.reply_labels:
        model.drop_layers_above_decision()
    load_trained_layers(model, previous, weights)
    head = create_head(previous.architecture.head, model.hidden_size, protocol.logit_count)
    state = {name.removeprefix("head."): value for name, value in weights.items() if name.startswith("head.")}
    columns = map_previous_columns(previous.protocol, protocol)
    for name, value in head.classifier.state_dict(prefix="classifier.").items():
        value[columns] = state[name]
        state[name] = value
    head.load_state_dict(state)
    model.head = head.to(model.device)


def extend_tfidf(classifier: TfidfClassifier, previous: Protocol, protocol: Protocol) -> TfidfClassifier:
    columns = map_previous_columns(previous, protocol)
    weights = np.zeros((len(classifier.keys), protocol.logit_count), dtype=np.float32)
    bias = np.zeros(protocol.logit_count, dtype=np.float32)
    weights[:, columns] = classifier.weights
    bias[columns] = classifier.bias
    return replace(classifier, weights=weights, bias=bias)


@torch.no_grad()
def synthesize_replay(
    head: Head, features: Tensor, detector: OutOfScopeDetector, previous: Protocol, protocol: Protocol
) -> tuple[list[Row], Tensor]:
    """Return rows and features that stand in for the previous training data, so that its labels are not forgotten.

    They are random rows of `features`, with the detector's columns sampled from its Gaussian model of that data. Their
    targets are the predictions of `head`, which must still have the previous weights.
    """
    count = min(max(_REPLAY_ROWS_PER_CLASS * len(detector.class_means), 2 * len(features)), _MAX_REPLAY_ROWS)
    rng = np.random.default_rng(0)
    replay_features = features[torch.from_numpy(rng.integers(len(features), size=count))]
    replay_features[:, head.detector_columns] = torch.from_numpy(detector.sample_features(count, rng)).to(features)
    logits = head.compute_logits(replay_features)[:, map_previous_columns(previous, protocol)]
    targets: list[dict[str, Target]] = [{} for _ in range(count)]
    for name, question in previous.questions.items():
        question_logits = logits[:, previous.slices[name]]
        probabilities = question_logits.sigmoid() if question.is_multilabel else question_logits.softmax(1)
        for row_targets, values in zip(targets, probabilities.tolist(), strict=True):
            row_targets[name] = dict(zip(question.labels, values, strict=True))
    return [Row("replay", targets=row_targets) for row_targets in targets], replay_features


def check_labels_have_rows(table: TargetTable, row_count: int, previous: Checkpoint) -> None:
    """Raise `InputError` if a label of `previous` is in none of the first `row_count` rows of `table`."""
    counts = table.get_values(range(row_count)).sum(0)
    if not counts[map_previous_columns(previous.protocol, table.protocol)].all():
        raise InputError(
            f"--init_from: the rows lack some labels of {previous.folder}, and it has no out-of-scope detector from "
            "which to synthesize them, so they would be forgotten. Add its training rows to --dataset_path."
        )
