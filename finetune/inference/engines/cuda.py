"""The CUDA engine: the native engine's planning and prefix cache, on varlen attention and CUDA graphs.

The base weights are on the device once, in their stored dtype. Full precision applies them and the adapters
separately, with the accuracy of fp32, so it needs no memory of its own. Each `KVBlock` holds its layers stacked in one
tensor [layers, slots, 2 * key-value heads, head_dim], so that copying a block is one kernel launch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from finetune.checkpoint.format import Checkpoint
from finetune.inference.engines.base import FULL_PRECISION, GenerationState, PrecisionConfig
from finetune.inference.engines.native import NativeEngine
from finetune.inference.models.registry import DecoderLayerConfig
from finetune.inference.runtime.compilation import CompileMode
from finetune.inference.runtime.cuda_layers import CudaLayers, DeviceWeights
from finetune.inference.runtime.cuda_linear import Fp8, MergedFloat, Unmerged, select_8bit_kernel, select_exact_kernel
from finetune.inference.runtime.cuda_memory import plan_memory
from finetune.inference.runtime.cuda_runner import PackedRunner, PackedTokens
from finetune.inference.runtime.layers import STAGES, DecoderLayers, MergedWeights
from finetune.inference.runtime.linear import ActivationObserver, LinearKernel, Nf4
from finetune.inference.runtime.paged_kv_cache import PagedKVCache
from finetune.inference.runtime.prefix_cache import KVBlock
from finetune.model.attention import Range, Span
from finetune.model.packing import Example, split_by_tokens
from finetune.model.varlen_attention import VarlenSequence, convert_spans, expand_ranges
from finetune.text.tokenization import Prompt
from finetune.utils.preemption import is_preemptible, yield_to_scheduler

_PREEMPTIBLE_TOKEN_BUDGET = 4096
_GATHERED_TOKENS_PER_TOKEN = 8


class CudaEngine(NativeEngine):
    """It also runs on a CPU, for tests, with a reference attention and without graph capture.

    `free_bytes` is the device memory that the engine may use. The other arguments are those of `NativeEngine`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: MergedWeights,
        config: DecoderLayerConfig,
        device: torch.device,
        cache_bytes: int,
        compile: bool | None,
        free_bytes: int,
    ) -> None:
        super().__init__(checkpoint, weights, config, device, cache_bytes, compile)
        architecture, prompt_format = checkpoint.architecture, checkpoint.prompt_format
        self._device_weights = DeviceWeights(weights, architecture.lora_alpha / architecture.lora_rank, device)
        self._slot_shape = (2 * config.num_key_value_heads, config.head_dim)
        layer_count = self._upper_layers.stop if architecture.reply_labels else self._lower_layers.stop
        self._memory = plan_memory(self._device_weights, config, layer_count, free_bytes - cache_bytes)
        self._embeddings = self._embeddings.to(device)
        self._added_embeddings = {token: row.to(device) for token, row in self._added_embeddings.items()}
        self._lm_head: Tensor | None = None
        self._static_kv_bytes = torch.zeros(self._memory.static_kv_bytes, dtype=torch.uint8, device=device)
        self._reply_caches: dict[torch.dtype, PagedKVCache] = {}
        rotary_table = self._compute_rotary_embedding(range(prompt_format.context_length))
        self._runner = PackedRunner(rotary_table, config.hidden_size, self._memory.token_budget)

        dimensions = [
            size for stage in STAGES for spec in config.get_weight_specs(stage).values() for size in spec.shape
        ]
        self._exact_kernel = select_exact_kernel(device)
        self._8bit_kernel = select_8bit_kernel(self._precisions.fast_float, device, dimensions)
        # Margins are stored under this name. They depend on the number formats, which differ between GPUs.
        number_format = "fp8" if isinstance(self._8bit_kernel, Fp8) else "int8"
        is_fp16 = self._precisions.get_dtype("bf16") == torch.float16
        self.device_type = f"{device.type}-{'fp16' if is_fp16 else number_format}"
        # 8-bit prefill reads two copies of the weights, which slows a short request, so `auto` does not select it.
        self.costs = self._precisions.estimate_costs(has_int8_kernel=False)

    @torch.inference_mode()
    def prepare_weights(self, precision: PrecisionConfig) -> None:
        with self._run_step():
            self._runner.graphs.clear()
            self._layers_by_precision.clear()
            self.prefix_cache.clear()
            self._only_resident_precision = precision.reply if precision.saves_memory else None
            if precision.saves_memory:
                self._device_weights.release()
            # Graphs hold the kernels that they captured, so a GPU compiles now and never in the background.
            if self._compiler.mode is CompileMode.DISABLED:
                return
            names = [precision.prompt, precision.decision]
            if self._compiler.mode is CompileMode.BLOCKING:
                names.append(FULL_PRECISION.prompt)
            for layers in map(self._get_layers, names):
                if layers.is_resident and layers.kernel.is_compilable and not layers.is_compiled:
                    layers.compile_stages()

    @torch.inference_mode()
    def compute_next_token_logits(
        self, generations: Sequence[GenerationState], precision: PrecisionConfig
    ) -> np.ndarray:
        waiting = [generation for generation in generations if generation.kv_cache is None]
        for indices in self._split_batches([generation.prompt for generation in waiting]):
            self._create_kv_caches([waiting[index] for index in indices], precision)
        with self._run_step():
            layers = self._get_layers(precision.reply)
            token_ids: list[int] = []
            positions: list[int] = []
            sequences = []
            for generation in generations:
                new_ids = generation.token_ids[generation.computed_token_count :]
                end = len(generation.prompt) + len(generation.token_ids)
                token_ids += new_ids
                positions += range(end - len(new_ids), end)
                sequences.append(VarlenSequence(len(new_ids), self._reserve_slots(generation, end, layers)))
            tokens = PackedTokens(layers, self._embed_tokens(token_ids), positions, sequences)
            keys_values = self._get_reply_cache(layers).keys_values
            (hidden,) = self._runner.run([tokens], range(self._upper_layers.stop), keys_values, is_static=True)
            last_indices = [end - 1 for end in accumulate(sequence.query_count for sequence in sequences)]
            logits = self._apply_lm_head(self._config.apply_norm(hidden[last_indices], self._final_norm), precision)
        for generation in generations:
            generation.computed_token_count = len(generation.token_ids)
        return logits.cpu().numpy()

    def _split_batches(self, prompts: Sequence[Prompt]) -> Iterator[list[int]]:
        """Also bound rows times the longest row: attention and pooling copy each row's tokens, shared or not."""
        budget = self._memory.token_budget
        budget = min(budget, _PREEMPTIBLE_TOKEN_BUDGET) if is_preemptible() else budget
        for indices in split_by_tokens([Example(prompt) for prompt in prompts], budget, shared=True):
            batch: list[int] = []
            max_length = 0
            for index in indices:
                max_length = max(max_length, len(prompts[index]))
                if batch and (len(batch) + 1) * max_length > _GATHERED_TOKENS_PER_TOKEN * budget:
                    yield batch
                    yield_to_scheduler()
                    batch, max_length = [], len(prompts[index])
                batch.append(index)
            yield batch
            yield_to_scheduler()  # Only between batches: another request would overwrite the static buffers.

    @contextmanager
    def _run_step(self) -> Iterator[None]:
        # Graph capture and Triton use the current device. A negative index leaves it unchanged.
        with self._lock, torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            yield

    def _get_layers(self, precision: str) -> CudaLayers:
        precision = self._precisions.resolve_precision(precision)
        if precision not in self._layers_by_precision:
            layers = self._layers_by_precision[precision] = self._create_layers(self._create_kernel(precision))
            layers.is_resident = self._only_resident_precision in (None, precision)
            layers.keeps_base_weights = self._only_resident_precision is None
        return cast("CudaLayers", self._layers_by_precision[precision])

    def _create_kernel(self, precision: str) -> LinearKernel:
        if precision in ("full", "int8"):
            return self._exact_kernel if precision == "full" else self._8bit_kernel
        float_kernel_type = MergedFloat if self._memory.fits_merged_copy else Unmerged
        kernel_type = Nf4 if precision == "nf4" else float_kernel_type
        return kernel_type(precision, self._precisions.get_dtype(precision), self._device)

    def _create_layers(self, kernel: LinearKernel) -> CudaLayers:
        merges_adapters = not isinstance(kernel, Unmerged | ActivationObserver)
        return CudaLayers(self._device_weights, self._activation_scales, self._config, kernel, merges_adapters)

    def _create_token_group(
        self, layers: DecoderLayers, hidden: Tensor, positions: Sequence[int], spans: list[Span], first_slot: int
    ) -> Any:
        return PackedTokens(layers, hidden, positions, convert_spans(spans, first_slot))

    def _run_layers(self, groups: list[Any], layer_range: range, cached: Sequence[KVBlock]) -> KVBlock:
        """If `cached` is not empty, the returned keys and values are valid only until the next call."""
        cached_count = sum(len(block.hidden) for block in cached)
        slot_count = cached_count + sum(len(group.positions) for group in groups)
        dtype = groups[0].layers.kernel.dtype
        keys_values = self._view_static_kv(len(layer_range), dtype)
        is_static = bool(cached) and slot_count < keys_values.shape[1]
        if not is_static:
            keys_values = keys_values.new_empty(len(layer_range), slot_count + 1, *self._slot_shape)
        if cached:
            keys_values[:, :cached_count] = torch.cat([_get_keys_values(block) for block in cached], dim=1)
        outputs = self._runner.run(groups, layer_range, keys_values, is_static)
        return KVBlock(keys_values[:, :slot_count], torch.cat([*(block.hidden for block in cached), *outputs]))

    def _view_static_kv(self, layer_count: int, dtype: torch.dtype) -> Tensor:
        elements = self._static_kv_bytes.view(dtype)
        shape = (layer_count, len(elements) // (layer_count * math.prod(self._slot_shape)), *self._slot_shape)
        return elements[: math.prod(shape)].view(shape)

    def _copy_slots(self, block: KVBlock, ranges: Sequence[Range]) -> KVBlock:
        keys_values = torch.cat([_get_keys_values(block)[:, start:end] for start, end in ranges], dim=1)
        return KVBlock(keys_values, torch.cat([block.hidden[start:end] for start, end in ranges]))

    def _create_kv_caches(self, generations: list[GenerationState], precision: PrecisionConfig) -> None:
        states = [generation.prefill_state for generation in generations]
        with self._run_step():
            if self._upper_layers:
                prompts = [generation.prompt for generation in generations]
                self._run_prefill(prompts, precision, self._upper_layers, states)
            layers = self._get_layers(precision.reply)
            cache = self._get_reply_cache(layers)
            for generation, state in zip(generations, states, strict=True):
                generation.kv_cache = cache.create_page_table()
                slots = torch.from_numpy(expand_ranges(self._reserve_slots(generation, len(generation.prompt), layers)))
                keys_values = torch.cat([_get_keys_values(block) for block in state.blocks.values()])
                cache.keys_values.index_copy_(1, slots.to(self._device), keys_values.to(layers.kernel.dtype))
                state.blocks.clear()

    def _get_reply_cache(self, layers: DecoderLayers) -> PagedKVCache:
        dtype = layers.kernel.dtype
        if dtype not in self._reply_caches:
            self._reply_caches[dtype] = PagedKVCache(self._upper_layers.stop, self._slot_shape, dtype, self._device)
        return self._reply_caches[dtype]

    def _reserve_slots(self, generation: GenerationState, token_count: int, layers: DecoderLayers) -> tuple[Range, ...]:
        cache = self._get_reply_cache(layers)
        previous_shape = cache.keys_values.shape
        ranges = cache.reserve_slots(generation.kv_cache, token_count)
        if cache.keys_values.shape != previous_shape:
            self._runner.graphs.clear()
        return ranges

    def _apply_lm_head(self, normed_hidden: Tensor, precision: PrecisionConfig) -> Tensor:
        """The LM head is never quantized here: it is a few percent of a step, and is often tied to the embeddings."""
        if self._lm_head is None:
            weight = self._weights.base.get("lm_head.weight")
            self._lm_head = self._embeddings if weight is None else weight.to(self._device)
        dtype = self._get_layers(precision.reply).kernel.dtype
        kernel = self._exact_kernel if dtype == torch.float32 else Unmerged(precision.reply, dtype, self._device)
        return kernel(normed_hidden, [self._lm_head])


def _get_keys_values(block: KVBlock) -> Tensor:
    return cast("Tensor", block.keys_values)
