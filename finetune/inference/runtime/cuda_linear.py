"""The linear kernels of the CUDA engine. Each is checked on the device before it is selected."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import linear

from finetune.inference.runtime.linear import BitsAndBytesInt8, Float, Int8, LinearKernel, PackedWeight
from finetune.model import torch_internals
from finetune.model.device import has_fast_bf16

logger = logging.getLogger(__name__)

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_MIN_FP8_CAPABILITY = (8, 9)
_MATRIX_ALIGNMENT = 16  # cuBLAS requires this of both axes of an 8-bit matrix.
_BF16_BITS_MASK = -(1 << 16)


class MergedFloat(Float):
    """16-bit weights with the adapter merged in."""

    is_compilable = True


class Unmerged(LinearKernel):
    """The base model's weight in its stored dtype, and the adapter in separate matmuls.

    The packed weight is the adapter's two factors, if any, followed by the base weight. It is not a copy, so all
    instances share it, and it is not rounded, so in fp32 this kernel is exact.
    """

    is_compilable = True

    def pack_weight(self, weight: Tensor, activation_scales: Tensor | None) -> PackedWeight:
        return [weight]

    def __call__(self, inputs: Tensor, packed_weight: PackedWeight) -> Tensor:
        *adapter, weight = packed_weight
        inputs = inputs.to(self.dtype)
        outputs = self._apply_base_weight(inputs, weight)
        if adapter:
            down, up = adapter
            outputs = outputs.add_(linear(linear(inputs, down), up))
        return outputs

    def _apply_base_weight(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return linear(inputs, weight.to(self.dtype)).float()


class SplitBf16(Unmerged):
    """fp32 inputs as the sum of two bf16 terms, which keeps 16 mantissa bits at twice the cost of a bf16 matmul."""

    def _apply_base_weight(self, inputs: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype != torch.bfloat16:
            return super()._apply_base_weight(inputs, weight)
        # A mask, because the compiler removes a cast to bf16 and back.
        high = (inputs.view(torch.int32) & _BF16_BITS_MASK).view(torch.float32)
        terms = torch.cat([high, inputs - high]).bfloat16()
        if terms.is_cuda:
            products = torch.mm(terms, weight.T, out_dtype=torch.float32)
        else:
            products = linear(terms.float(), weight.float())
        return products[: len(inputs)] + products[len(inputs) :]


class TensorCoreInt8(Int8):
    """int8 through cuBLAS, whose fast kernels take a column-major right operand."""

    def _pack_integers(self, integers: Tensor) -> Tensor:
        return integers

    def _multiply_integers(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return torch_internals.multiply_int8(inputs, weight.T)


class Fp8(TensorCoreInt8):
    """FP8 E4M3. The scales are applied outside the matmul, where the compiler fuses them into the next operator."""

    def __init__(self, precision: str, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(precision, dtype, device)
        self._unit_scale = torch.ones((), device=device)

    def _quantize_rows(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        scales = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-20) / _FP8_MAX
        return (matrix * scales.reciprocal()).to(torch.float8_e4m3fn), scales

    def _multiply_integers(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return torch_internals.multiply_fp8(inputs, weight.T, self._unit_scale)


def select_exact_kernel(device: torch.device) -> LinearKernel:
    """Return the fastest kernel that has the accuracy of fp32."""
    kernel = SplitBf16("full", torch.float32, device)
    if has_fast_bf16(device) and _check_kernel(kernel, torch.bfloat16, tolerance=1e-4):
        return kernel
    return Unmerged("full", torch.float32, device)


def select_8bit_kernel(dtype: torch.dtype, device: torch.device, dimensions: Iterable[int]) -> LinearKernel:
    """Return the fastest working 8-bit kernel for matrices whose axes have the sizes in `dimensions`."""
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= _MIN_FP8_CAPABILITY
    if all(size % _MATRIX_ALIGNMENT == 0 for size in dimensions):
        for kernel_type in (Fp8, TensorCoreInt8) if has_fp8 else (TensorCoreInt8,):
            kernel = kernel_type("int8", dtype, device)
            if _check_kernel(kernel, torch.float32, tolerance=0.06):
                return kernel
    return BitsAndBytesInt8("int8", dtype, device)


def compute_relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference divided by the norm of `expected`. It is NaN if either contains NaN."""
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def _check_kernel(kernel: LinearKernel, weight_dtype: torch.dtype, tolerance: float) -> bool:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(32, 256, generator=generator)
    weight = torch.randn(128, 256, generator=generator).to(weight_dtype)
    try:
        outputs = kernel(inputs.to(kernel.device), kernel.pack_weight(weight.to(kernel.device), None))
        error = compute_relative_error(outputs.cpu(), linear(inputs, weight.float()))
        if error < tolerance:
            return True
        cause = f"its relative error is {error:.2g}, above {tolerance}"
    except torch_internals.API_ERRORS as exception:
        cause = str(exception)
    logger.warning("The %s kernel does not work here, so a slower one is used: %s", type(kernel).__name__, cause)
    return False
