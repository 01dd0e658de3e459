"""Decoder layers whose weights are merged and quantized on the device, and whose stages `torch.compile` fuses."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.inference.runtime.cuda_linear import compute_relative_error
from finetune.inference.runtime.layers import STAGES, DecoderLayers, LayerConfig, MergedWeights, StageWeights
from finetune.inference.runtime.linear import LinearKernel, PackedWeight
from finetune.model import torch_internals

logger = logging.getLogger(__name__)

_EXAMPLE_TOKEN_COUNT = 1056  # The size that the kernels are tuned for. It differs from any other axis of a tensor.


class DeviceWeights:
    """A checkpoint's tensors on `device`, in their stored dtype and without their adapters merged."""

    def __init__(self, host_weights: MergedWeights, lora_scale: float, device: torch.device) -> None:
        self.host_weights = host_weights
        self._lora_scale = lora_scale
        self._device = device
        self._resident: dict[tuple[str, ...], Tensor] = {}

    def get_host_tensor(self, name: str) -> Tensor:
        trained = self.host_weights.trained
        return trained[name] if name in trained else self.host_weights.base[name]

    def load_base(self, names: tuple[str, ...], keep_resident: bool) -> Tensor:
        """Return the concatenation of the tensors `names`. With `keep_resident`, later calls return the same one."""
        tensor = self._resident.get(names)
        if tensor is None:
            tensor = torch.cat([self.get_host_tensor(name).to(self._device) for name in names])
        if keep_resident:
            self._resident[names] = tensor
        return tensor

    def load_adapter(self, names: tuple[str, ...], dtype: torch.dtype) -> list[Tensor]:
        """Return `[down, up]`, where `up @ down` is the update of the concatenated matrices, or `[]` without LoRA."""
        trained = self.host_weights.trained
        if names[0].replace(".weight", ".lora_A.weight") not in trained:
            return []
        downs, ups = (
            [trained[name.replace(".weight", f".lora_{factor}.weight")].to(self._device).float() for name in names]
            for factor in "AB"
        )
        return [torch.cat(downs).to(dtype), (self._lora_scale * torch.block_diag(*ups)).to(dtype)]

    def release(self) -> None:
        """Drop the resident tensors."""
        self._resident.clear()


class CudaLayers(DecoderLayers):
    """With `merges_adapters`, `kernel` packs merged fp32 matrices. Otherwise it must be, or wrap, `Unmerged`."""

    def __init__(
        self,
        weights: DeviceWeights,
        activation_scales: Mapping[str, Tensor],
        config: LayerConfig,
        kernel: LinearKernel,
        merges_adapters: bool,
    ) -> None:
        super().__init__(weights.host_weights, activation_scales, config, kernel)
        self.keeps_base_weights = True
        """If False, base weights that this object loads are freed after use."""
        self._device_weights = weights
        self._merges_adapters = merges_adapters

    def compile_stages(self) -> None:
        """Compile both stages. If that fails, or changes their results, log it and leave them uncompiled."""
        logger.info("Compiling the %s layer for this GPU. --compile False skips this.", self.kernel.precision)
        try:
            stages = [self._compile_stage(*pair) for pair in zip(STAGES, self.get_layer(0), strict=True)]
        except Exception as error:  # Compilation runs Triton and a C compiler, which fail in many ways.
            logger.warning("Compiling failed, so the %s layers run uncompiled: %s", self.kernel.precision, error)
            return
        self.project_qkv, self.apply_output_and_mlp = stages
        self.is_compiled = True

    def _compile_stage(self, name: str, weights: StageWeights) -> Callable[..., Any]:
        stage = getattr(self._config, name)
        compiled_stage = torch_internals.compile_function(stage)

        def run_stage(weights: StageWeights, *inputs: Tensor) -> Sequence[Tensor]:
            for tensor in inputs:
                torch_internals.mark_dynamic(tensor, 0)
            return compiled_stage(weights, *inputs)

        with torch.random.fork_rng(devices=[]):
            examples = self._config.create_example_inputs(name, _EXAMPLE_TOKEN_COUNT, self.kernel.dtype)
        examples = [tensor.to(self.kernel.device) for tensor in examples]
        tolerance = {"full": 1e-3, "bf16": 0.03}.get(self.kernel.precision, 0.15)
        for found, expected in zip(run_stage(weights, *examples), stage(weights, *examples), strict=True):
            if not (error := compute_relative_error(found, expected)) < tolerance:
                raise RuntimeError(f"the compiled {name} has a relative error of {error:.2g}, above {tolerance}")
        return run_stage

    def _load_tensor(self, names: tuple[str, ...]) -> Tensor:
        merged = self._device_weights.load_base(names, self.keeps_base_weights).to(torch.float32, copy=True)
        if merged.ndim == 2 and (adapter := self._device_weights.load_adapter(names, torch.float32)):
            down, up = adapter
            merged.addmm_(up, down)
        return merged

    def _load_matrix(self, names: tuple[str, ...], activation_scales: Tensor | None) -> PackedWeight:
        if self._merges_adapters:
            scales = None if activation_scales is None else activation_scales.to(self.kernel.device)
            return super()._load_matrix(names, scales)
        base = self._device_weights.load_base(names, self.keeps_base_weights)
        *kernel_state, weight = self.kernel.pack_weight(base, None)
        return [*kernel_state, *self._device_weights.load_adapter(names, self.kernel.dtype), weight]
