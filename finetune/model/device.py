"""Device selection, and the number formats that are fast on each device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from finetune.errors import InputError
from finetune.model.torch_internals import has_int8_matmul, has_packed_int8_linear

# Below this hidden size, matmuls are too small for a lower precision to save time.
MIN_HIDDEN_SIZE_FOR_LOW_PRECISION = 256


def select_device(name: str) -> torch.device:
    """Return the torch device `name`. For `auto`, return CUDA if it is available, and otherwise the CPU.

    Raises:
        InputError: If a tensor cannot be allocated on the device.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.empty(1, device=device)
    except RuntimeError, AssertionError, ImportError:
        raise InputError(f"--device {name} is not available here. Use auto, cpu or a GPU such as cuda:0.") from None
    return device


def measure_free_gpu_memory(device: torch.device) -> int:
    """Return the free bytes on the CUDA `device`, after releasing the blocks that torch's allocator has cached."""
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU `tensor` to `device`. Unlike `tensor.to(device)`, this does not wait for a GPU's queued kernels."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN attention inside the block. It builds a plan for each new shape, and most batches have one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_enabled:  # The flag is global: restoring False could overwrite another thread's restored True.
            torch.backends.cuda.enable_cudnn_sdp(True)


def bound_kernel_caches() -> None:
    """Limit the kernel caches of oneDNN and torch to 128 shapes, unless the user has set their capacity.

    At the default of 1,024 shapes, requests of varied lengths fill 1.5 GB. Both libraries read the capacity only from
    the environment, at the first matmul of the process.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def has_cpu_feature(*features: str) -> bool:
    """Return whether the CPU has any of `features`, which are keys of `torch.cpu.get_capabilities()`."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 matmul instructions."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and has_cpu_feature("avx512_bf16", "amx_bf16")


def has_vnni_int8(device: torch.device) -> bool:
    """Return whether torch's int8 matmul runs on AVX-512 VNNI. On other CPUs it is a scalar loop."""
    return device.type == "cpu" and has_cpu_feature("avx512_vnni") and has_int8_matmul()


def has_fast_int8(device: torch.device) -> bool:
    """Return whether int8 matmuls are faster than unquantized ones on `device`.

    On a GPU, bitsandbytes' int8 is slower than 16-bit floats.
    """
    return has_vnni_int8(device) or (device.type == "cpu" and has_cpu_feature("avx2") and has_packed_int8_linear())


def get_token_budget(device: torch.device) -> int:
    """Return the target number of tokens in one forward pass."""
    return 1024 if device.type == "cpu" else 16_384


class DevicePrecisions:
    """Maps precision names to dtypes and costs, for a model of `hidden_size` on `device`.

    Full precision is fp32 on every device, unless `fits_fp32` is False. On a GPU without bf16, `bf16` means fp16.
    """

    def __init__(self, device: torch.device, hidden_size: int, fits_fp32: bool = True) -> None:
        self._device = device
        self._gains_from_low_precision = hidden_size >= MIN_HIDDEN_SIZE_FOR_LOW_PRECISION
        self._16bit_dtype = torch.float16 if device.type == "cuda" and not has_fast_bf16(device) else torch.bfloat16
        is_16bit_faster = self._gains_from_low_precision and (device.type == "cuda" or has_fast_bf16(device))
        self.fast_float = self._16bit_dtype if is_16bit_faster else torch.float32
        self._full_dtype = torch.float32 if fits_fp32 else self.fast_float
        # With more tokens, the MLP's temporaries exceed the CPU cache and cause page faults in every layer.
        self.mlp_token_count = get_token_budget(device) // 2

    def resolve_precision(self, precision: str) -> str:
        """Replace `float` by the name of the fastest unquantized precision."""
        if precision == "float":
            return "full" if self.fast_float == self._full_dtype else "bf16"
        return precision

    def get_dtype(self, precision: str) -> torch.dtype:
        """Return the dtype of the tensors that `precision` does not quantize."""
        return {"full": self._full_dtype, "bf16": self._16bit_dtype}.get(precision, self.fast_float)

    def estimate_costs(self, has_int8_kernel: bool) -> dict[str, float]:
        """Return the approximate time relative to full precision, for each precision config that is faster."""
        costs = {"bf16": 0.55} if self.fast_float != self._full_dtype else {}
        if has_int8_kernel and self._gains_from_low_precision and has_fast_int8(self._device):
            # Without VNNI, int8-prefill slows a short request, which reads both the int8 and the fp32 weights.
            costs |= {"int8-prefill": 0.35, "int8": 0.3} if has_vnni_int8(self._device) else {"int8": 0.65}
        return costs
