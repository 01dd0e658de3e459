"""Every private torch API that the package calls.

Each `has_*` function runs its operators once on a small input, so that a caller can select a public kernel when a
torch release has removed or changed them.
"""

import ctypes
import logging
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

API_ERRORS = (AttributeError, ImportError, RuntimeError, TypeError)
"""What a call raises after its API has changed."""

_PACKING_TOKEN_COUNT = 64  # The batch size for which oneDNN chooses the weight layout.
_PLANNED_THREAD_COUNT = 8  # Selects which loops are parallel. Compiled code reads the actual count at run time.


def pack_linear_weight(weight: Tensor) -> Tensor:
    """Return `weight` [out, in] in oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_TOKEN_COUNT)


def apply_packed_linear(inputs: Tensor, packed_weight: Tensor) -> Tensor:
    """Multiply `inputs` [tokens, in] by a weight from `pack_linear_weight`."""
    return torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, None, "none", [], "")


def multiply_int8(left: Tensor, right: Tensor) -> Tensor:
    """Return the int32 product of two int8 matrices."""
    return torch._int_mm(left, right)


def pack_int8_weight(weight: Tensor) -> Tensor:
    """Return the int8 `weight` [out, in] as a oneDNN tensor [in, out]."""
    return torch.ops.onednn.qlinear_prepack(weight, None)


def apply_packed_int8_linear(inputs: Tensor, packed_weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """Multiply uint8 `inputs` [tokens, in] by a weight from `pack_int8_weight`, and return fp32 outputs.

    `scales` (fp32) and `zero_points` (int64 zeros) have one entry for each output channel. Without VNNI, oneDNN adds
    pairs of products in saturating int16, so the result is exact only if no such sum exceeds 32,767.
    """
    return torch.ops.onednn.qlinear_pointwise.default(
        inputs, 1.0, 0, packed_weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def has_packed_int8_linear() -> bool:
    """Return whether `pack_int8_weight` and `apply_packed_int8_linear` work."""

    def apply_linear(inputs: Tensor, weight: Tensor) -> Tensor:
        scales = weight.new_ones(len(weight))
        return apply_packed_int8_linear(inputs.byte(), pack_int8_weight(weight.char()), scales, (scales - 1).long())

    return _check_linear(apply_linear)


@cache
def has_packed_linear() -> bool:
    """Return whether `pack_linear_weight` and `apply_packed_linear` work."""
    return _check_linear(lambda inputs, weight: apply_packed_linear(inputs, pack_linear_weight(weight)))


@cache
def has_int8_matmul() -> bool:
    """Return whether `multiply_int8` works."""
    return _check_linear(lambda inputs, weight: multiply_int8(inputs.char(), weight.char().T.contiguous()))


def _check_linear(apply_linear: Callable[[Tensor, Tensor], Tensor]) -> bool:
    """Return whether `apply_linear(inputs, weight)` is exact on small integers."""
    inputs = torch.arange(32 * 16, dtype=torch.float32, device="cpu").view(32, 16) % 7
    weight = inputs[:8].flip(1) - 3
    try:
        return torch.equal(apply_linear(inputs, weight).float(), (inputs[:, None] * weight).sum(2))
    except API_ERRORS:
        return False


def set_local_mkl_thread_count(thread_count: int) -> int:
    """Set the calling thread's MKL thread count, and return the previous one. 0 means MKL's default.

    This has no effect if torch does not export MKL.
    """
    set_thread_count = getattr(_open_torch_library(), "MKL_Set_Num_Threads_Local", None)
    return set_thread_count(thread_count) if set_thread_count else 0


@cache
def _open_torch_library() -> ctypes.CDLL:
    """Symbol lookup also searches the library's dependencies, one of which links MKL statically."""
    return ctypes.CDLL(torch._C.__file__)


def load_compiled_package(path: Path) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Return the function in an AOTInductor package, or raise one of `API_ERRORS`.

    The public loader imports the whole compiler, which takes longer than the rest of loading a model.
    """
    loader: Any = torch._C._aoti.AOTIModelPackageLoader
    return loader(str(path), "model", True, 1, -1).run


def compile_package(program: torch.export.ExportedProgram, path: Path) -> None:
    """Compile `program` to an AOTInductor package at `path`. This patches Inductor for the rest of the process."""
    from torch._inductor import aoti_compile_and_package, ir, lowering, mkldnn_ir
    from torch._inductor.virtualized import V

    def lower_packed_linear(*arguments: Any) -> Any:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))

    def lower_packed_int8_linear(inputs: Any, scale: float, zero_point: int, *arguments: Any) -> Any:
        scale_constant = V.graph.add_tensor_constant(torch.tensor(scale), name="input_scale")
        zero_point_constant = V.graph.add_tensor_constant(torch.tensor(zero_point).int(), name="input_zero_point")
        node = mkldnn_ir.QLinearPointwisePT2E.create(inputs, scale_constant, zero_point_constant, *arguments)
        return ir.TensorBox.create(node)

    # The default lowerings and the pattern matcher's fusions require constant weights. Here weights are arguments.
    lowering.lowerings[torch.ops.mkldnn._linear_pointwise.default] = lower_packed_linear
    lowering.lowerings[torch.ops.onednn.qlinear_pointwise.default] = lower_packed_int8_linear
    options = {
        "pattern_matcher": False,
        "realize_reads_threshold": 1,  # Otherwise GELU is computed twice: for the token's range, and to quantize it.
        "cpp.dynamic_threads": True,
        "cpp.threads": _PLANNED_THREAD_COUNT,
    }
    aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def multiply_fp8(left: Tensor, right: Tensor, unit_scale: Tensor) -> Tensor:
    """Return the bf16 product of two FP8 matrices. `right` is column-major, and `unit_scale` is a scalar 1."""
    return torch._scaled_mm(left, right, unit_scale, unit_scale, out_dtype=torch.bfloat16, use_fast_accum=True)


VarlenLayout = tuple[Tensor, Tensor, int, int]
"""The query offsets, the key offsets, and upper bounds on a sequence's query count and key count."""


def run_flash_attention(query: Tensor, key: Tensor, value: Tensor, layout: VarlenLayout, scale: float) -> Tensor:
    """Causal attention on packed [tokens, heads, head_dim]. The public `varlen_attn` lacks shared key heads in 2.11."""
    return torch.ops.aten._flash_attention_forward(query, key, value, *layout, 0.0, True, False, scale=scale)[0]


def compute_flash_gradients(
    output_gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, layout: VarlenLayout, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `run_flash_attention` for `query`, `key` and `value`."""
    output, logsumexp, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
        query, key, value, *layout, 0.0, True, False, scale=scale
    )
    tensors = output_gradient.contiguous(), query, key, value, output, logsumexp
    return torch.ops.aten._flash_attention_backward(*tensors, *layout, 0.0, True, rng_state, unused, scale=scale)


def run_efficient_attention(query: Tensor, key: Tensor, value: Tensor, layout: VarlenLayout, scale: float) -> Tensor:
    """Like `run_flash_attention`, for any dtype and CUDA device, but with as many key heads as query heads."""
    causal_from_bottom_right = 2
    output, *_ = torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, *layout, 0.0, causal_from_bottom_right, scale=scale
    )
    return output[0]


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Make `compile_function` treat the size of `axis` as a variable."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `torch.compile(function)`. After a compiler error, it logs a warning and runs `function` instead."""
    from torch._dynamo import config, exc

    # The limit is per code object, and each model shape and kernel in the process takes one entry.
    config.recompile_limit = max(config.recompile_limit, 64)
    current_function = torch.compile(function, dynamic=False)

    def run_function(*args: Any, **kwargs: Any) -> Any:
        nonlocal current_function
        try:
            return current_function(*args, **kwargs)
        except exc.TorchDynamoException as error:
            logger.warning("Compiling failed, so %s runs uncompiled: %s", function.__qualname__, error)
            current_function = function
            return function(*args, **kwargs)

    return run_function
