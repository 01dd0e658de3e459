"""Selects the engine and the precision config for a checkpoint. Only the selected engine's libraries are imported."""

import logging
from dataclasses import replace

from finetune.checkpoint.base_model import list_weight_files, read_config
from finetune.checkpoint.format import ONNX_MODEL, WEIGHTS, Checkpoint
from finetune.errors import InputError, require_extra
from finetune.inference.engines.base import FULL_PRECISION, PRECISION_CONFIGS, Engine, PrecisionConfig

logger = logging.getLogger(__name__)

DEFAULT_CACHE_MB = 512
UNMEASURED_MARGIN = 3.0
_MAX_GPU_MEMORY_FRACTION = 0.7  # Larger weights are distributed over the available devices.
_TWO_COPIES_SIZE_FACTORS = {None: 3.0, 8: 1.5, 4: 1.0}  # Relative to 16-bit files, by the bits of a QLoRA base model.


def load_engine(
    checkpoint: Checkpoint,
    device: str = "auto",
    cache_mb: float = DEFAULT_CACHE_MB,
    compile: bool | None = None,
    base_model: str | None = None,
) -> Engine:
    """Return the fastest engine that supports `checkpoint`. The options are those of `Decider.from_pretrained`.

    Raises:
        InputError: If `device` is unavailable, `cache_mb` is negative, or the base model cannot be found.
    """
    if ONNX_MODEL in checkpoint.files:
        with require_extra("onnx"):
            from finetune.inference.engines.onnx import OnnxEngine

        return OnnxEngine(checkpoint, device)
    if cache_mb < 0:
        raise InputError(f"--cache_mb cannot be negative, got {cache_mb}. Use 0 to disable the cache.")
    base_directory = checkpoint.base.get_directory(base_model)
    from safetensors.torch import load

    from finetune.inference.engines.native import NativeEngine
    from finetune.inference.engines.native_encoder import NativeEncoderEngine
    from finetune.inference.models.registry import create_decoder_config, find_encoder_family
    from finetune.inference.runtime.layers import MergedWeights
    from finetune.model.device import bound_kernel_caches, measure_free_gpu_memory, select_device

    bound_kernel_caches()
    trained = load(checkpoint.get_file_path(WEIGHTS).read_bytes())
    torch_device = select_device(device)
    use_device_map, fits_fp32 = False, True
    if torch_device.type == "cuda":
        weight_bytes = sum(path.stat().st_size for path in list_weight_files(base_directory))
        usable_bytes = _MAX_GPU_MEMORY_FRACTION * measure_free_gpu_memory(torch_device)
        use_device_map = device == "auto" and weight_bytes > usable_bytes
        # The transformers engine holds the model twice: in 16 bits, and in fp32 for rows near a boundary.
        fits_fp32 = _TWO_COPIES_SIZE_FACTORS[checkpoint.base.bits] * weight_bytes <= usable_bytes

    def create_transformers_engine(is_reference: bool = False) -> Engine:
        from finetune.inference.engines.transformers import TransformersEngine

        if not fits_fp32 and not is_reference:
            logger.warning(
                "An fp32 copy of the model does not fit on %s, so full precision is 16-bit there. Guarantees that "
                "were certified in fp32 may not hold near a threshold. Run `finetune calibrate` on this device.",
                torch_device,
            )
        return TransformersEngine(checkpoint, base_directory, trained, torch_device, use_device_map, fits_fp32)

    architecture = checkpoint.architecture
    prompt_format = checkpoint.prompt_format
    max_length = prompt_format.context_length if architecture.reply_labels else prompt_format.max_length
    config = read_config(base_directory)
    lora_scale = architecture.lora_alpha / architecture.lora_rank
    if (family := find_encoder_family(config)) and not checkpoint.base.bits:
        weights = MergedWeights(base_directory, trained, lora_scale, family.base_prefix)
        return NativeEncoderEngine(checkpoint, weights, config, torch_device, compile)
    layer_config = create_decoder_config(config, max_length)
    if layer_config and not use_device_map and not checkpoint.base.bits:
        weights = MergedWeights(base_directory, trained, lora_scale)
        if "model.norm.weight" in weights.base:  # A model saved without its LM head has other tensor names.
            arguments = checkpoint, weights, layer_config, torch_device, int(cache_mb * 2**20), compile
            if torch_device.type != "cuda":
                return NativeEngine(*arguments)
            from finetune.inference.engines.cuda import CudaEngine
            from finetune.inference.engines.cuda_check import load_checked_engine

            engine = load_checked_engine(
                checkpoint,
                lambda: CudaEngine(*arguments, measure_free_gpu_memory(torch_device)),
                lambda: create_transformers_engine(is_reference=True),
            )
            return engine or create_transformers_engine()
    return create_transformers_engine()


def select_precision(
    checkpoint: Checkpoint, engine: Engine, bits: str | int | None, prefill_only: bool | None
) -> tuple[PrecisionConfig, float]:
    """Return the precision config, and the margin within which its results are recomputed at full precision.

    Args:
        checkpoint: Provides the measured quantization margins.
        engine: Provides the supported configs and their costs.
        bits: The `quantize_bits` option.
        prefill_only: The `quantize_prefill_only` option.

    Raises:
        InputError: If `bits` is not `auto`, `none`, 4 or 8.
    """
    bits = str(bits).lower()
    margins = checkpoint.margins
    if bits not in ("auto", "none", "4", "8"):
        raise InputError(f"--quantize_bits is {bits!r}. Use auto, none, 4 or 8.")
    if bits == "auto" and prefill_only is not False:
        return _select_fastest_precision(checkpoint, engine, bool(prefill_only))
    if bits == "none" or (bits == "auto" and not ("int8" in margins and margins["int8"].passed)):
        return FULL_PRECISION, 0.0
    name = ("nf4" if bits == "4" else "int8") + ("" if prefill_only is False else "-prefill")
    if PRECISION_CONFIGS[name] not in engine.precision_configs:
        if bits != "auto":
            logger.warning("--quantize_bits has no effect: an ONNX export or a QLoRA checkpoint has a fixed precision.")
        return FULL_PRECISION, 0.0
    if name not in margins:
        logger.warning(
            "Quantization was never measured on this checkpoint, so its margin is wide. Run `finetune calibrate`."
        )
        return PRECISION_CONFIGS[name], UNMEASURED_MARGIN
    return PRECISION_CONFIGS[name], margins[name].margin


def _select_fastest_precision(
    checkpoint: Checkpoint, engine: Engine, prefill_only: bool
) -> tuple[PrecisionConfig, float]:
    """Minimize the time of the first pass plus that of recomputation, among configs that passed the margin check."""
    margins = checkpoint.margins
    total_costs = {
        name: cost + margins[name].rerun_work
        for name, cost in engine.costs.items()
        if name in margins and margins[name].passed and not (prefill_only and PRECISION_CONFIGS[name].saves_memory)
    }
    name = min(total_costs, key=total_costs.__getitem__, default="")
    if not name or total_costs[name] >= 1:
        return FULL_PRECISION, 0.0
    return replace(PRECISION_CONFIGS[name], reply="float"), margins[name].margin  # No margin check covers a reply.
