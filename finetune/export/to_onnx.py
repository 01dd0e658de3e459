"""The ONNX export: a checkpoint directory that `Decider` loads without torch or the base model."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from finetune.checkpoint.format import DETECTOR_WEIGHTS, SEEN_ROWS, TFIDF_WEIGHTS, TOKENIZER, Checkpoint
from finetune.checkpoint.seen_rows import copy_seen_rows
from finetune.export.graph import save_graph
from finetune.model.decision_model import DecisionModel
from finetune.model.heads import PoolingIndices
from finetune.stats.thresholds import list_uncertified_guarantees


class _DecisionGraph(nn.Module):
    """Maps right-padded ids [B, S], and each row's first input token and last token, to logits and features."""

    def __init__(self, model: DecisionModel) -> None:
        super().__init__()
        self.backbone = model.backbone
        self.head = model.head
        self._is_encoder = model.is_encoder

    def forward(self, input_ids: Tensor, body_start: Tensor, decision_index: Tensor) -> tuple[Tensor, Tensor]:
        row_count, length = input_ids.shape
        offsets = torch.arange(length)
        row_starts = torch.arange(row_count) * length
        if self._is_encoder:  # An encoder pools every token, and must not attend to padding.
            body_start = body_start * 0
            token_counts = decision_index[:, None] + 1
            output = self.backbone(input_ids, attention_mask=(offsets < token_counts).long())
        else:
            token_counts = (decision_index - body_start)[:, None]
            output = self.backbone(input_ids, use_cache=False)
        hidden = output.last_hidden_state.flatten(0, 1)
        token_indices = (row_starts + body_start)[:, None] + torch.minimum(offsets, token_counts - 1)
        indices = PoolingIndices(token_indices, (offsets < token_counts) / token_counts)
        features = self.head.compute_features(hidden[row_starts + decision_index], hidden, indices)
        return self.head.compute_logits(features), features[:, self.head.detector_columns]


def write_onnx(checkpoint: Checkpoint, model: DecisionModel, directory: Path, int8: bool) -> None:
    """Save the merged `model` of `checkpoint` in `directory`. With `int8`, guarantees become uncertified."""
    batch = torch.export.Dim("batch")
    length = torch.export.Dim("length", max=checkpoint.prompt_format.context_length)
    dynamic_shapes = {0: batch, 1: length}, {0: batch}, {0: batch}
    example_inputs = {
        "input_ids": torch.ones(2, 9, dtype=torch.long),
        "body_start": torch.tensor([1, 2]),
        "decision_index": torch.tensor([8, 6]),
    }
    with TemporaryDirectory(dir=directory) as temporary_name:
        graph_directory = Path(temporary_name)
        graph = _DecisionGraph(model)
        output_names = ["scores", "features"]
        save_graph(graph, example_inputs, dynamic_shapes, output_names, graph_directory, int8, skip_last_matmul=True)
        files = {path.name: path.read_bytes() for path in graph_directory.iterdir()}
    for name in checkpoint.files.keys() & {TOKENIZER, TFIDF_WEIGHTS, DETECTOR_WEIGHTS}:
        files[name] = checkpoint.get_file_path(name).read_bytes()
    files[SEEN_ROWS] = copy_seen_rows(checkpoint)
    calibration = checkpoint.calibration
    if int8:
        guarantees = list_uncertified_guarantees(checkpoint.protocol, calibration.min_precision)
        calibration = replace(calibration, guarantees=guarantees)
    replace(checkpoint, calibration=calibration, margins={}, files={}).save(files, directory)
