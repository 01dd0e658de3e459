"""A transformers encoder with a head on one of its layers."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import normalizers
from torch import Tensor, nn
from transformers import AttentionInterface

from finetune.checkpoint.base_model import read_config
from finetune.checkpoint.embedding_model import read_json, read_pooling_mode
from finetune.checkpoint.encoder_types import get_position_offset
from finetune.data.batching import pad_token_ids
from finetune.errors import InputError
from finetune.model.added_tokens import load_tokenizer
from finetune.model.attention import compute_fused_attention
from finetune.model.decision_model import DecisionModel
from finetune.model.heads import ENCODER_POOLINGS, Head, PoolingIndices
from finetune.model.packing import Batch, Example
from finetune.model.transformers_internals import set_attention_implementation
from finetune.text.tokenization import PromptFormat

# Their linear layers run on the rows' tokens concatenated, and only attention sees padding.
_UNPADDED_TYPES = ("bert", "roberta", "xlm-roberta")
_UNPADDED_ATTENTION = "decision_tokens_unpadded"
_MIN_BUCKET_LENGTH = 16
_TOKEN_MULTIPLE = 32  # oneDNN builds a kernel for each new token count, which costs a third of a step


class EncoderModel(DecisionModel):
    """A `Batch` range covers a row's tokens but the last, which stands where a decoder has its decision token."""

    is_encoder = True

    def _find_layers(self) -> tuple[nn.ModuleList, nn.Module]:
        AttentionInterface.register(_UNPADDED_ATTENTION, _compute_unpadded_attention)
        self._position_offset = get_position_offset(self.config.to_dict())
        self.is_unpadded = self.config.model_type in _UNPADDED_TYPES
        layers = next(module for module in self.lm.modules() if isinstance(module, nn.ModuleList))
        return layers, getattr(self.lm, "final_norm", nn.Identity())

    def _call_backbone(self, inputs: dict[str, Any]) -> None:
        self.lm(**inputs)

    def build_batch(self, examples: Sequence[Example]) -> Batch:
        rows = [example.prompt.ids for example in examples]
        padded_ids, mask = pad_token_ids(rows)
        extra_inputs: dict[str, Any] = {}
        if self.is_unpadded:
            set_attention_implementation(self.lm, _UNPADDED_ATTENTION)
            filler = (0, -int(mask.sum()) % _TOKEN_MULTIPLE)
            ids = np.pad(np.fromiter(chain.from_iterable(rows), np.int64), filler)[None]
            position_ids = np.pad(mask.nonzero()[1], filler)[None] + self._position_offset
            inputs = {"input_ids": ids, "position_ids": position_ids, "token_type_ids": np.zeros_like(ids)}
            extra_inputs = _plan_length_buckets(mask.sum(1), filler, self.device)
            ranges = [(start, end - 1) for start, end in pairwise(accumulate(map(len, rows), initial=0))]
        else:
            inputs = {"input_ids": padded_ids, "attention_mask": mask}
            ranges = [(index * mask.shape[1], index * mask.shape[1] + len(row) - 1) for index, row in enumerate(rows)]
        tensors = {name: torch.from_numpy(array).to(self.device) for name, array in inputs.items()}
        return Batch(tensors | extra_inputs, ranges)

    def compute_features(self, hidden: Tensor, batch: Batch, head: Head) -> Tensor:
        indices = PoolingIndices.from_ranges([[(start, last + 1)] for start, last in batch.input_ranges], hidden.device)
        return head.compute_features(hidden[:0], hidden, indices)


def _plan_length_buckets(lengths: np.ndarray, filler: tuple[int, int], device: torch.device) -> dict[str, Any]:
    """Group rows by the power of two above their length, so that attention computes little padding."""
    starts = lengths.cumsum() - lengths
    bucket_ids = np.ceil(np.log2(lengths.clip(min=_MIN_BUCKET_LENGTH)))
    masks = []
    token_indices = []
    for bucket_id in np.unique(bucket_ids):
        rows = bucket_ids == bucket_id
        offsets = np.arange(lengths[rows].max())
        masks.append(offsets < lengths[rows, None])
        token_indices.append((starts[rows, None] + offsets * masks[-1]).ravel())
    padded_indices = np.concatenate(token_indices)
    real_positions = np.flatnonzero(np.concatenate([mask.ravel() for mask in masks]))
    unpadded_indices = np.pad(real_positions[padded_indices[real_positions].argsort()], filler)
    return {
        "bucket_masks": [torch.from_numpy(mask).to(device) for mask in masks],
        "padded_indices": torch.from_numpy(padded_indices).to(device),
        "unpadded_indices": torch.from_numpy(unpadded_indices).to(device),
    }


def _compute_unpadded_attention(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    masks = kwargs["bucket_masks"]
    buckets = (
        states[0].transpose(0, 1).index_select(0, kwargs["padded_indices"]).split([mask.numel() for mask in masks])
        for states in (query, key, value)
    )
    dtype = torch.float32 if query.is_cpu else query.dtype  # on a CPU, the bf16 kernel's backward pass is far slower
    outputs = []
    for mask_BS, *states in zip(masks, *buckets, strict=True):
        query_BHSD, key_BHSD, value_BHSD = (
            values.unflatten(0, mask_BS.shape).transpose(1, 2).to(dtype) for values in states
        )
        with torch.autocast(query.device.type, enabled=False):
            output_BHSD = compute_fused_attention(query_BHSD, key_BHSD, value_BHSD, mask_BS[:, None, None])
        outputs.append(output_BHSD.transpose(1, 2).flatten(0, 1).to(query.dtype))
    return torch.cat(outputs).index_select(0, kwargs["unpadded_indices"])[None], None


def select_pooling(directory: Path) -> str:
    """Return a sentence-transformers model's pooling mode, or `mean` for a plain encoder."""
    mode = read_pooling_mode(directory)
    return mode if mode in ENCODER_POOLINGS else "mean"


def get_encoder_context_length(directory: Path) -> int:
    config = read_config(directory)
    return int(config.get("max_position_embeddings", 512)) - get_position_offset(config)


def load_encoder_tokenizer(directory: Path, **format_options: Any) -> tuple[str, PromptFormat]:
    """Return the tokenizer as JSON and its prompt format, which starts with the model's own query prompt."""
    backend = load_tokenizer(directory).backend_tokenizer
    backend.no_padding()
    if read_json(directory / "sentence_bert_config.json").get("do_lower_case"):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    settings = read_json(directory / "config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}
    prompt = prompts.get(settings.get("default_prompt_name")) or prompts.get("query") or ""
    ids = backend.encode(prompt.rstrip()).ids
    if len(backend.encode("").ids) != 2:
        raise InputError(f"{directory}: the tokenizer must put one token, such as [CLS], at each end of a text.")
    return backend.to_str(), PromptFormat(ids[:-1], ids[-1], ids[-1], {}, is_encoder=True, **format_options)
