"""Transformer layers at one precision, loaded on first use.

A layer is two pure functions, called stages, one on each side of attention, so that each can be compiled.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors.torch import load_file
from torch import Tensor

from finetune.checkpoint.base_model import list_weight_files
from finetune.inference.runtime.linear import ActivationObserver, LinearKernel, PackedWeight

STAGES = ("project_qkv", "apply_output_and_mlp")
_VOCABULARY_BLOCK_SIZE = 4096  # Quantizing the whole LM head at once would set the peak memory of the process.


class WeightSpec(NamedTuple):
    """One weight of a stage. A matrix is packed by the linear kernel, and a vector stays in fp32."""

    shape: tuple[int, ...]
    sources: tuple[str, ...]
    """Names of the Hugging Face tensors, relative to the layer, that are concatenated along axis 0."""


@dataclass
class StageWeights:
    """The weights of one stage of one layer, by name."""

    kernel: LinearKernel
    vectors: dict[str, Tensor]
    matrices: dict[str, PackedWeight]

    def apply_linear(self, name: str, inputs: Tensor) -> Tensor:
        """Multiply `inputs` [tokens, in] by the matrix `name`, and return fp32 outputs [tokens, out]."""
        return self.kernel(inputs, self.matrices[name])

    @cached_property
    def tensors(self) -> list[Tensor]:
        """All tensors, in the order in which a compiled stage takes them."""
        return [*self.vectors.values(), *(tensor for matrix in self.matrices.values() for tensor in matrix)]

    def replace_tensors(self, tensors: Iterator[Tensor]) -> StageWeights:
        """Return weights with the same names and the values from `tensors`. This is the inverse of `tensors`."""
        vectors = {name: next(tensors) for name in self.vectors}
        matrices = {name: [next(tensors) for _ in matrix] for name, matrix in self.matrices.items()}
        return StageWeights(self.kernel, vectors, dict(matrices))


class LayerWeights(NamedTuple):
    qkv: StageWeights
    output: StageWeights


LayerStage = Callable[..., Sequence[Tensor]]
"""Takes `StageWeights`, then tensors whose first axis is tokens, and returns tensors with the same first axis."""


class LayerConfig(Protocol):
    """A frozen dataclass of JSON values that defines a model family's layer."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def layer_prefix(self) -> str:
        """The part of a Hugging Face tensor name before the layer index."""

    @property
    def project_qkv(self) -> LayerStage: ...

    @property
    def apply_output_and_mlp(self) -> LayerStage: ...

    def get_weight_specs(self, stage: str) -> dict[str, WeightSpec]:
        """Return the weights of `stage` by name. The order of the matrices numbers the stored activation scales."""

    def create_example_inputs(self, stage: str, token_count: int, dtype: torch.dtype) -> list[Tensor]:
        """Return arbitrary inputs of `stage`, for tracing. `dtype` is that of attention."""


class WeightSource(Protocol):
    def get(self, name: str, /) -> Tensor:
        """Return the fp32 tensor with the Hugging Face name `name`."""


class MergedWeights:
    """A base model's tensors, with trained tensors substituted and LoRA adapters merged.

    Args:
        base_directory: Contains the base model's safetensors files.
        trained: The checkpoint's tensors.
        lora_scale: LoRA alpha divided by rank.
        base_prefix: Removed from the names in the base model's files, for example `bert.`.
    """

    def __init__(
        self, base_directory: Path, trained: dict[str, Tensor], lora_scale: float, base_prefix: str = ""
    ) -> None:
        self.trained = trained
        self._paths = list_weight_files(base_directory)
        self._lora_scale = lora_scale
        self._base_prefix = base_prefix
        self.remap_files()

    def remap_files(self) -> None:
        """Memory-map the base model's files again, which releases the pages that have been read."""
        self.base: dict[str, Tensor] = {}
        for path in self._paths:
            for name, tensor in load_file(path).items():
                # Checkpoints converted from TensorFlow, such as bert-base-uncased, use the legacy names.
                name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
                self.base[name.removeprefix(self._base_prefix)] = tensor

    def get(self, name: str) -> Tensor:
        """Return a merged fp32 copy of the tensor `name`."""
        weight = (self.trained[name] if name in self.trained else self.base[name]).to(torch.float32, copy=True)
        down = self.trained.get(name.replace(".weight", ".lora_A.weight"))
        up = self.trained.get(name.replace(".weight", ".lora_B.weight"))
        if name.endswith(".weight") and down is not None and up is not None:
            weight.addmm_(up.float(), down.float(), alpha=self._lora_scale)
        return weight


class PackedLayers:
    """A model's layers, with weights packed for `kernel`.

    The keys of `activation_scales` are `LAYER.MATRIX`: the layer's index, and the matrix's index in the layer.
    """

    def __init__(
        self, weights: WeightSource, activation_scales: Mapping[str, Tensor], config: LayerConfig, kernel: LinearKernel
    ) -> None:
        self.kernel = kernel
        self.project_qkv = config.project_qkv
        self.apply_output_and_mlp = config.apply_output_and_mlp
        self.is_compiled = False
        self.is_resident = True
        """If False, each use of a layer loads it again, which saves memory."""
        self._weights = weights
        self._activation_scales = activation_scales
        self._config = config
        self._layers: dict[int, LayerWeights] = {}

    def get_layer(self, index: int) -> LayerWeights:
        """Return the weights of layer `index`, loading them if necessary."""
        layer = self._layers.get(index) or self._load_layer(index)
        if self.is_resident:
            self._layers[index] = layer
        return layer

    def collect_activation_scales(self) -> dict[str, Tensor]:
        """Return the scales that were measured, if `kernel` is an `ActivationObserver`."""
        return {
            f"{layer_index}.{matrix_index}": ActivationObserver.compute_scales(matrix)
            for layer_index, layer in self._layers.items()
            for matrix_index, matrix in enumerate([*layer.qkv.matrices.values(), *layer.output.matrices.values()])
        }

    def _load_layer(self, index: int) -> LayerWeights:
        stages = []
        matrix_index = 0
        for stage in STAGES:
            weights = StageWeights(self.kernel, {}, {})
            for name, spec in self._config.get_weight_specs(stage).items():
                names = tuple(f"{self._config.layer_prefix}.{index}.{source}" for source in spec.sources)
                if len(spec.shape) == 1:
                    weights.vectors[name] = self._load_tensor(names).to(self.kernel.device)
                else:
                    scales = self._activation_scales.get(f"{index}.{matrix_index}")
                    weights.matrices[name] = self._load_matrix(names, scales)
                    matrix_index += 1
            stages.append(weights)
        return LayerWeights(*stages)

    def _load_tensor(self, names: tuple[str, ...]) -> Tensor:
        """Return the concatenation of the merged fp32 tensors `names`."""
        parts = [self._weights.get(name) for name in names]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _load_matrix(self, names: tuple[str, ...], activation_scales: Tensor | None) -> PackedWeight:
        return self.kernel.pack_weight(self._load_tensor(names), activation_scales)


class DecoderLayers(PackedLayers):
    """The layers and the LM head of a decoder."""

    _weights: MergedWeights

    def compute_vocabulary_logits(self, normed_hidden: Tensor) -> Tensor:
        """Map final hidden states [tokens, hidden] to logits [tokens, vocabulary]."""
        return torch.cat([self.kernel(normed_hidden, block) for block in self._lm_head_blocks], dim=1)

    @cached_property
    def _lm_head_blocks(self) -> list[PackedWeight]:
        name = "lm_head.weight" if "lm_head.weight" in self._weights.base else "model.embed_tokens.weight"
        blocks = self._weights.base[name].split(_VOCABULARY_BLOCK_SIZE)
        packed_blocks = [self.kernel.pack_weight(block.float(), None) for block in blocks]
        self._weights.remap_files()
        return packed_blocks

    def _load_layer(self, index: int) -> LayerWeights:
        layer = super()._load_layer(index)
        self._weights.remap_files()
        return layer
