"""Linear kernels: the weight format and the matmul of each precision.

Quantized kernels use one activation scale for each token, so no result depends on other sequences in the batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from finetune.model import torch_internals
from finetune.model.device import has_cpu_feature, has_fast_bf16, has_fast_int8, has_vnni_int8
from finetune.model.quantizer import load_bitsandbytes

_NF4_BLOCK_SIZE = 64

PackedWeight = Sequence[Tensor]
"""A weight matrix in one kernel's format, with its scales."""


class LinearKernel(ABC):
    is_compilable = False

    def __init__(self, precision: str, dtype: torch.dtype, device: torch.device) -> None:
        self.precision = precision
        self.device = device
        self.dtype = dtype
        """The dtype of attention, and of keys and values."""

    @abstractmethod
    def pack_weight(self, weight: Tensor, activation_scales: Tensor | None) -> PackedWeight:
        """Convert the fp32 `weight` [out, in]. `activation_scales` [in] is the magnitude of each input channel."""

    def create_traceable_weight(self, weight: Tensor) -> PackedWeight:
        """Return `pack_weight`'s result with each oneDNN tensor, which cannot be traced, replaced by a dense one."""
        tensors = self.pack_weight(weight, None)
        return [torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_mkldnn else tensor for tensor in tensors]

    @abstractmethod
    def __call__(self, inputs: Tensor, packed_weight: PackedWeight) -> Tensor:
        """Map `inputs` [tokens, in] to fp32 outputs [tokens, out]."""


class Float(LinearKernel):
    def pack_weight(self, weight: Tensor, activation_scales: Tensor | None) -> PackedWeight:
        return [weight.to(self.device, self.dtype)]

    def __call__(self, inputs: Tensor, packed_weight: PackedWeight) -> Tensor:
        return torch.nn.functional.linear(inputs.to(self.dtype), packed_weight[0]).float()


class PackedFloat(LinearKernel):
    """oneDNN with prepacked weights, which is twice as fast as torch's default for fp32 or for few tokens."""

    is_compilable = True

    def pack_weight(self, weight: Tensor, activation_scales: Tensor | None) -> PackedWeight:
        return [torch_internals.pack_linear_weight(weight.to(self.dtype))]

    def __call__(self, inputs: Tensor, packed_weight: PackedWeight) -> Tensor:
        return torch_internals.apply_packed_linear(inputs.to(self.dtype), packed_weight[0]).float()


class Int8(LinearKernel):
    """int8 weights and activations, on AVX-512 VNNI instructions."""

    is_compilable = True

    def pack_weight(self, weight: Tensor, activation_scales: Tensor | None) -> PackedWeight:
        weight, input_scales = _apply_smoothquant(weight, activation_scales)
        integers, weight_scales = self._quantize_rows(weight)
        tensors = self._pack_integers(integers), weight_scales.flatten(), input_scales
        return [tensor.to(self.device) for tensor in tensors]

    def __call__(self, inputs: Tensor, packed_weight: PackedWeight) -> Tensor:
        weight, weight_scales, input_scales = packed_weight
        integers, token_scales = self._quantize_rows(inputs * input_scales)
        return self._multiply_integers(integers, weight).float().mul_(token_scales).mul_(weight_scales)

    def _quantize_rows(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Return `matrix` as symmetric int8, and the scale [rows, 1] of each row."""
        scales = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
        return (matrix * scales.reciprocal()).round_().to(torch.int8), scales

    def _pack_integers(self, integers: Tensor) -> Tensor:
        return integers.T.contiguous()

    def _multiply_integers(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return torch_internals.multiply_int8(inputs, weight)


class BitsAndBytesInt8(Int8):
    """The same arithmetic as `Int8`, on a GPU or on a CPU without AVX2."""

    is_compilable = False

    def _pack_integers(self, integers: Tensor) -> Tensor:
        load_bitsandbytes()  # Registers the operator.
        return integers

    def _multiply_integers(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return torch.ops.bitsandbytes.int8_linear_matmul(inputs, weight)


class Avx2Int8(LinearKernel):
    """int8 weights and uint8 activations on oneDNN, for x86 processors without AVX-512 VNNI.

    AVX2 adds each two adjacent products in saturating int16, so the weight scale also keeps the sum of adjacent
    weights within 128 (255 * 128 < 2**15). Asymmetric activations offset the resulting loss of resolution.
    """

    is_compilable = True

    def pack_weight(self, weight: Tensor, activation_scales: Tensor | None) -> PackedWeight:
        weight, input_scales = _apply_smoothquant(weight, activation_scales)
        pair_sums = weight[:, 1:] + weight[:, :-1]
        weight_scales = torch.maximum(weight.abs().amax(1), pair_sums.abs().amax(1)).clamp(min=1e-20) / 127
        integers = (weight / weight_scales[:, None]).round_().to(torch.int8)
        row_sums = integers.sum(1) * weight_scales
        zero_points = torch.zeros(len(weight), dtype=torch.long)
        return [torch_internals.pack_int8_weight(integers), weight_scales, zero_points, row_sums, input_scales]

    def __call__(self, inputs: Tensor, packed_weight: PackedWeight) -> Tensor:
        weight, weight_scales, zero_points, row_sums, input_scales = packed_weight
        inputs = inputs * input_scales
        minima = inputs.amin(-1, keepdim=True)
        token_scales = (inputs.amax(-1, keepdim=True) - minima).clamp(min=1e-20) / 255
        integers = inputs.sub_(minima).mul_(token_scales.reciprocal()).round_().to(torch.uint8)
        outputs = torch_internals.apply_packed_int8_linear(integers, weight, weight_scales, zero_points)
        return outputs.mul_(token_scales).addcmul_(minima, row_sums)


class Nf4(LinearKernel):
    """4-bit NormalFloat weights, dequantized for each matmul."""

    def pack_weight(self, weight: Tensor, activation_scales: Tensor | None) -> PackedWeight:
        quantize_4bit = load_bitsandbytes().functional.quantize_4bit
        weight, input_scales = _apply_smoothquant(weight, activation_scales)
        codes, state = quantize_4bit(weight.to(self.device), blocksize=_NF4_BLOCK_SIZE, quant_type="nf4")
        return [codes, state.absmax, input_scales.to(self.device)]

    def __call__(self, inputs: Tensor, packed_weight: PackedWeight) -> Tensor:
        codes, absmax, input_scales = packed_weight
        shape = (2 * codes.numel() // inputs.shape[1], inputs.shape[1])
        weight = torch.ops.bitsandbytes.dequantize_4bit(codes, absmax, _NF4_BLOCK_SIZE, "nf4", shape, self.dtype)
        return torch.nn.functional.linear((inputs * input_scales).to(self.dtype), weight).float()


class ActivationObserver(LinearKernel):
    """Wraps `kernel`, and accumulates the fourth moment of each input channel in the packed weight.

    The fourth moment emphasizes a channel's outliers, which determine the quantization step of a token.
    """

    def __init__(self, kernel: LinearKernel) -> None:
        super().__init__(kernel.precision, kernel.dtype, kernel.device)
        self._kernel = kernel

    def pack_weight(self, weight: Tensor, activation_scales: Tensor | None) -> PackedWeight:
        sums = torch.zeros(weight.shape[1], dtype=torch.float64, device="cpu")  # MPS has no float64.
        token_count = sums.new_zeros(())
        return [sums, token_count, *self._kernel.pack_weight(weight, activation_scales)]

    def __call__(self, inputs: Tensor, packed_weight: PackedWeight) -> Tensor:
        sums, token_count, *inner_weight = packed_weight
        sums += inputs.float().pow(4).sum(0).cpu()
        token_count += len(inputs)
        return self._kernel(inputs, inner_weight)

    @staticmethod
    def compute_scales(packed_weight: PackedWeight) -> Tensor:
        """Return the activation scales [in] of the inputs that `packed_weight` has been applied to."""
        sums, token_count, *_ = packed_weight
        return (sums / token_count).pow(0.25).float().cpu()


def create_kernel(precision: str, dtype: torch.dtype, device: torch.device) -> LinearKernel:
    """Return the fastest kernel for `precision` that works on `device`."""
    if precision == "nf4":
        return Nf4(precision, dtype, device)
    if precision == "int8":
        if has_vnni_int8(device):
            return Int8(precision, dtype, device)
        return (Avx2Int8 if has_fast_int8(device) else BitsAndBytesInt8)(precision, dtype, device)
    is_x86 = device.type == "cpu" and has_cpu_feature("avx2")
    has_dtype = dtype == torch.float32 or has_fast_bf16(device)  # oneDNN rejects bf16 on older processors.
    can_pack = is_x86 and has_dtype and torch_internals.has_packed_linear()
    return (PackedFloat if can_pack else Float)(precision, dtype, device)


def _apply_smoothquant(weight: Tensor, activation_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Move half of each input channel's magnitude into `weight`. Return that weight and the factors for the inputs."""
    if activation_scales is None:
        return weight, torch.ones(weight.shape[1])
    column_scales = weight.square().mean(0).sqrt()
    min_scale = 0.05 * float(activation_scales.mean()) + 1e-12
    factors = (activation_scales.clamp(min=min_scale) / column_scales.clamp(min=1e-8)).sqrt()
    return weight * factors, 1 / factors
