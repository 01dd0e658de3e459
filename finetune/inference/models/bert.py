"""BERT-style encoders without padding: BERT, RoBERTa, XLM-RoBERTa and MPNet.

Axes: T tokens, W hidden size, B sequences of equal length, L length, H heads, D head dimension.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from finetune.checkpoint.encoder_types import get_position_offset
from finetune.inference.models.registry import ENCODER_FAMILIES
from finetune.inference.runtime.compilation import Compiler
from finetune.inference.runtime.layers import PackedLayers, StageWeights, WeightSource, WeightSpec
from finetune.inference.runtime.linear import ActivationObserver, LinearKernel, create_kernel
from finetune.model.attention import compute_fused_attention, compute_unfused_attention
from finetune.model.device import DevicePrecisions
from finetune.model.threads import limit_threads_to_idle_cores
from finetune.utils.preemption import yield_to_scheduler

# MPNet's relative position buckets, for each direction. transformers ignores the config for these.
_BUCKET_COUNT = 16
_EXACT_BUCKET_COUNT = 8
_MAX_BUCKET_DISTANCE = 128
# Up to this length, building a bf16 kernel for each shape takes longer than attention does in fp32.
_MAX_FP32_ATTENTION_LENGTH = 64


@dataclass(frozen=True)
class BertLayerConfig:
    hidden_size: int
    intermediate_size: int
    layer_norm_eps: float
    model_type: str = "bert"

    layer_prefix = "encoder.layer"

    def get_weight_specs(self, stage: str) -> dict[str, WeightSpec]:
        family = ENCODER_FAMILIES[self.model_type]
        size = self.hidden_size
        modules: dict[str, WeightSpec] = {"qkv": WeightSpec((3 * size, size), family.qkv_modules)}
        if stage == "apply_output_and_mlp":
            modules = {
                "output": WeightSpec((size, size), (family.output_module,)),
                "attention_norm": WeightSpec((size,), (family.attention_norm_module,)),
                "up": WeightSpec((self.intermediate_size, size), ("intermediate.dense",)),
                "down": WeightSpec((size, self.intermediate_size), ("output.dense",)),
                "mlp_norm": WeightSpec((size,), ("output.LayerNorm",)),
            }
        specs = {}
        for name, (shape, sources) in modules.items():
            specs[name] = WeightSpec(shape, tuple(f"{source}.weight" for source in sources))
            specs[f"{name}_bias"] = WeightSpec(shape[:1], tuple(f"{source}.bias" for source in sources))
        return specs

    def project_qkv(self, weights: StageWeights, hidden_TW: Tensor) -> list[Tensor]:
        """Return the concatenated queries, keys and values [T, 3W]."""
        return [self._apply_dense(weights, "qkv", hidden_TW).to(weights.kernel.dtype)]

    def apply_output_and_mlp(self, weights: StageWeights, hidden_TW: Tensor, attended_TW: Tensor) -> list[Tensor]:
        """Return the layer's output [T, W]."""
        hidden_TW = self._apply_dense(weights, "output", attended_TW).add_(hidden_TW)
        hidden_TW = self.apply_norm(
            hidden_TW, weights.vectors["attention_norm"], weights.vectors["attention_norm_bias"]
        )
        intermediate = gelu(self._apply_dense(weights, "up", hidden_TW))
        hidden_TW = self._apply_dense(weights, "down", intermediate).add_(hidden_TW)
        return [self.apply_norm(hidden_TW, weights.vectors["mlp_norm"], weights.vectors["mlp_norm_bias"])]

    def apply_norm(self, hidden_TW: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Apply LayerNorm over the last axis."""
        return layer_norm(hidden_TW, [self.hidden_size], weight, bias, self.layer_norm_eps)

    def create_example_inputs(self, stage: str, token_count: int, dtype: torch.dtype) -> list[Tensor]:
        hidden_TW = torch.randn(token_count, self.hidden_size)
        return [hidden_TW] if stage == "project_qkv" else [hidden_TW, torch.randn_like(hidden_TW, dtype=dtype)]

    @staticmethod
    def _apply_dense(weights: StageWeights, name: str, inputs: Tensor) -> Tensor:
        return weights.apply_linear(name, inputs).add_(weights.vectors[f"{name}_bias"])


class BertEncoder:
    """The forward pass of an encoder. The caller must serialize calls from different threads.

    Args:
        weights: Its `get` returns an fp32 tensor by Hugging Face name, without the family's `base_prefix`.
        config: The parsed `config.json` of a model that `find_encoder_family` accepts.
        layer_count: How many layers to run, from the first. None runs all.
        device: Where the model runs.
        compile: True compiles layers on first use, False never does, and None compiles in the background once busy.
    """

    def __init__(
        self,
        weights: WeightSource,
        config: dict[str, Any],
        layer_count: int | None,
        device: torch.device,
        compile: bool | None,
    ) -> None:
        family = ENCODER_FAMILIES[config["model_type"]]
        self.layer_count: int = layer_count or config["num_hidden_layers"]
        self.precisions = DevicePrecisions(device, config["hidden_size"])
        self._weights = weights
        self._device = device
        self._head_count = config["num_attention_heads"]
        self._layer_config = BertLayerConfig(
            config["hidden_size"],
            config["intermediate_size"],
            config.get("layer_norm_eps", 1e-12),
            config["model_type"],
        )
        self._compiler = Compiler(self._layer_config, compile)
        self._layers_by_precision: dict[str, PackedLayers] = {}
        self._activation_scales: Mapping[str, Tensor] = {}
        self._padding_id = offset - 1 if (offset := get_position_offset(config)) else None

        self._word_embeddings = weights.get("embeddings.word_embeddings.weight").to(device)
        self._position_embeddings = weights.get("embeddings.position_embeddings.weight").to(device)
        if family.has_token_types:
            type_embedding = weights.get("embeddings.token_type_embeddings.weight")[0].to(device)
            self._position_embeddings = self._position_embeddings + type_embedding
        self._embedding_norm = [weights.get(f"embeddings.LayerNorm.{name}").to(device) for name in ("weight", "bias")]
        self._relative_bias_HLL = None
        if family.has_relative_bias:
            buckets_LL = _compute_relative_buckets(len(self._position_embeddings))
            bias_LLH = weights.get("encoder.relative_attention_bias.weight")[buckets_LL]
            self._relative_bias_HLL = bias_LLH.permute(2, 0, 1).contiguous().to(device)

    @property
    def activation_scales(self) -> Mapping[str, Tensor]:
        """The SmoothQuant scales of the quantized precisions. Setting them discards all packed weights."""
        return self._activation_scales

    @activation_scales.setter
    def activation_scales(self, scales: Mapping[str, Tensor]) -> None:
        self._activation_scales = scales
        self.release_weights()

    def release_weights(self) -> None:
        """Discard the packed weights of all precisions. They are loaded again on use."""
        self._layers_by_precision.clear()

    def load_weights(self, precision: str) -> None:
        """Pack the weights for `precision` now, and compile if that was requested, so that no request waits."""
        layers = self._get_layers(precision)
        for index in range(self.layer_count):
            layers.get_layer(index)

    def compute_hidden_states(self, token_id_rows: Sequence[Sequence[int]], precision: str = "full") -> Tensor:
        """Return the last layer's fp32 output [total tokens, hidden], with the sequences in the order given.

        Args:
            token_id_rows: At least one non-empty sequence. Adjacent ones of equal length share an attention call, so
                sorting by length is faster.
            precision: `full`, `float`, `bf16`, `int8` or `nf4`.
        """
        layers = self._get_layers(precision)
        start_time = time.perf_counter()
        hidden_TW = self._run_layers(layers, token_id_rows)
        self._compiler.record_runtime(time.perf_counter() - start_time, self._layers_by_precision.values())
        return hidden_TW

    def measure_activation_scales(self, token_id_rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """Measure the activation scales on `token_id_rows`, assign them to `activation_scales` and return them."""
        layers = PackedLayers(self._weights, {}, self._layer_config, ActivationObserver(self._create_kernel("full")))
        self._run_layers(layers, token_id_rows)
        self.activation_scales = scales = layers.collect_activation_scales()
        return scales

    def _create_kernel(self, precision: str) -> LinearKernel:
        return create_kernel(precision, self.precisions.get_dtype(precision), self._device)

    def _get_layers(self, precision: str) -> PackedLayers:
        precision = self.precisions.resolve_precision(precision)
        if precision not in self._layers_by_precision:
            kernel = self._create_kernel(precision)
            layers = PackedLayers(self._weights, self._activation_scales, self._layer_config, kernel)
            self._compiler.attach_stages(layers)
            self._layers_by_precision[precision] = layers
        return self._layers_by_precision[precision]

    @torch.inference_mode()
    @limit_threads_to_idle_cores()
    def _run_layers(self, layers: PackedLayers, token_id_rows: Sequence[Sequence[int]]) -> Tensor:
        group_shapes = [(len(list(group)), length) for length, group in groupby(map(len, token_id_rows))]
        group_sizes = [count * length for count, length in group_shapes]
        hidden_TW = self._embed_tokens(token_id_rows)
        for index in range(self.layer_count):
            yield_to_scheduler()
            weights = layers.get_layer(index)
            (qkv,) = layers.project_qkv(weights.qkv, hidden_TW)
            outputs = [
                self._compute_attention(group_qkv.view(*shape, 3, self._head_count, -1))
                for group_qkv, shape in zip(qkv.split_with_sizes(group_sizes), group_shapes, strict=True)
            ]
            attended_TW = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
            (hidden_TW,) = layers.apply_output_and_mlp(weights.output, hidden_TW, attended_TW)
        return hidden_TW

    def _embed_tokens(self, token_id_rows: Sequence[Sequence[int]]) -> Tensor:
        token_ids = np.fromiter(chain.from_iterable(token_id_rows), np.int64)
        lengths = np.fromiter(map(len, token_id_rows), np.int64)
        row_starts = np.repeat(lengths.cumsum() - lengths, lengths)
        if self._padding_id is None:
            positions = np.arange(len(token_ids)) - row_starts
        else:  # As in transformers, a padding token inside the text takes position `pad_token_id` and is not counted.
            is_counted = token_ids != self._padding_id
            counts = is_counted.cumsum()
            positions = (counts - (counts - is_counted)[row_starts]) * is_counted + self._padding_id
        hidden_TW = self._position_embeddings.index_select(0, torch.from_numpy(positions).to(self._device))
        hidden_TW += self._word_embeddings.index_select(0, torch.from_numpy(token_ids).to(self._device))
        return self._layer_config.apply_norm(hidden_TW, *self._embedding_norm)

    def _compute_attention(self, qkv_BL3HD: Tensor) -> Tensor:
        dtype = qkv_BL3HD.dtype
        if qkv_BL3HD.is_cpu and qkv_BL3HD.shape[1] <= _MAX_FP32_ATTENTION_LENGTH:
            qkv_BL3HD = qkv_BL3HD.float()
        query, key, value = qkv_BL3HD.permute(2, 0, 3, 1, 4)
        bias = None
        if self._relative_bias_HLL is not None:
            length = query.shape[2]
            bias = self._relative_bias_HLL[None, :, :length, :length].to(query.dtype).contiguous()
        if query.is_cpu and query.dtype == torch.bfloat16:
            output_BHLD = compute_unfused_attention(query, key, value, bias, query.shape[-1] ** -0.5)
        else:
            output_BHLD = compute_fused_attention(query, key, value, bias)
        return output_BHLD.transpose(1, 2).flatten(0, 1).flatten(1).to(dtype)


def _compute_relative_buckets(length: int) -> Tensor:
    """Return MPNet's bucket [query, key] for each pair of positions: exact when near, and logarithmic when far."""
    positions = torch.arange(length)
    offsets = positions[None] - positions[:, None]
    distances = offsets.abs()
    log_ratios = (distances.clamp(min=1) / _EXACT_BUCKET_COUNT).log()
    log_fractions = log_ratios / math.log(_MAX_BUCKET_DISTANCE / _EXACT_BUCKET_COUNT)
    far_buckets = _EXACT_BUCKET_COUNT + (log_fractions * (_BUCKET_COUNT - _EXACT_BUCKET_COUNT)).long()
    buckets = torch.where(distances < _EXACT_BUCKET_COUNT, distances, far_buckets.clamp(max=_BUCKET_COUNT - 1))
    return buckets + (offsets > 0) * _BUCKET_COUNT
