"""The native decoder engine. It computes only the required layers and tokens, each at the precision of its role."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from finetune.checkpoint.format import ACTIVATION_SCALES, Checkpoint
from finetune.inference.engines.base import (
    FULL_PRECISION,
    PRECISION_CONFIGS,
    Engine,
    GenerationState,
    PrecisionConfig,
    PrefillState,
)
from finetune.inference.models.registry import DecoderLayerConfig
from finetune.inference.runtime.compilation import CompileMode, Compiler
from finetune.inference.runtime.kv_cache import SequenceKVCache, decode_tokens
from finetune.inference.runtime.layers import DecoderLayers, MergedWeights
from finetune.inference.runtime.linear import ActivationObserver, LinearKernel, create_kernel
from finetune.inference.runtime.prefill_plan import PrefillPlan, build_prefill_plan
from finetune.inference.runtime.prefix_cache import KVBlock, PrefixCache, split_into_blocks
from finetune.model.attention import AttentionGroup, Range, Span, compute_attention, plan_attention
from finetune.model.device import DevicePrecisions, get_token_budget
from finetune.model.heads import Head, PooledHead, PoolingIndices, load_head
from finetune.model.packing import Example, split_by_tokens
from finetune.model.threads import limit_threads_to_idle_cores
from finetune.text.tokenization import Prompt, TokenIds
from finetune.utils.forking import create_fork_safe_lock
from finetune.utils.preemption import yield_to_scheduler


@dataclass
class _TokenGroup:
    """New tokens that run at one precision."""

    layers: DecoderLayers
    hidden: Tensor
    rotary_embedding: tuple[Tensor, Tensor]
    attention_plan: list[AttentionGroup]


class NativeEngine(Engine):
    precision_configs = tuple(PRECISION_CONFIGS.values())
    prefix_cache: PrefixCache

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: MergedWeights,
        config: DecoderLayerConfig,
        device: torch.device,
        cache_bytes: int,
        compile: bool | None,
    ) -> None:
        self._weights = weights
        self._config = config
        self._device = device
        self._output_count = checkpoint.output_count
        self._precisions = DevicePrecisions(device, config.hidden_size)
        self.costs = self._precisions.estimate_costs(has_int8_kernel=True)
        self.prefix_cache = PrefixCache(cache_bytes)
        has_scales = ACTIVATION_SCALES in checkpoint.files
        self._activation_scales = load_file(checkpoint.get_file_path(ACTIVATION_SCALES)) if has_scales else {}
        self._compiler = Compiler(config, compile)
        self.device_type = device.type
        self._lock = create_fork_safe_lock()  # Reentrant, since a preemption callback may call the engine.
        self._layers_by_precision: dict[str, DecoderLayers] = {}
        self._heads_by_dtype: dict[torch.dtype, Head] = {}
        self._prefix_blocks: dict[tuple[str, int], KVBlock] = {}
        self._only_resident_precision: str | None = None
        self._head = load_head(checkpoint.architecture.head, weights.trained).to(device)
        self._final_norm = weights.get("model.norm.weight").to(device)
        self._embeddings = weights.base["model.embed_tokens.weight"]
        self._added_embeddings = dict(zip(checkpoint.prompt_format.new_ids, weights.trained["token_rows"], strict=True))
        layer_count = sum(name.endswith(".input_layernorm.weight") for name in weights.base)
        self._lower_layers = range(checkpoint.architecture.decision_layer)
        self._upper_layers = range(checkpoint.architecture.decision_layer, layer_count)

    def prepare_weights(self, precision: PrecisionConfig) -> None:
        self._only_resident_precision = precision.reply if precision.saves_memory else None
        self._layers_by_precision.clear()
        self.prefix_cache.clear()
        if self._compiler.mode is CompileMode.BLOCKING:  # No request, or its rerun, should wait for a layer to load.
            for layers in map(self._get_layers, (precision.prompt, precision.decision, FULL_PRECISION.prompt)):
                for index in self._lower_layers if layers.is_resident else ():
                    layers.get_layer(index)

    def has_cached(self, instruction: TokenIds, precision: PrecisionConfig) -> bool:
        if not instruction:
            return True
        last_hash, _ = split_into_blocks(b"", instruction)[-1]
        return (_get_cache_namespace(precision, self._lower_layers), last_hash) in self.prefix_cache

    def clear_cache(self) -> None:
        with self._lock:
            self.prefix_cache.clear()

    @torch.inference_mode()
    def compute_head_logits(
        self, prompts: Sequence[Prompt], precision: PrecisionConfig, states: Sequence[PrefillState]
    ) -> np.ndarray:
        logits = np.empty((len(prompts), self._output_count), dtype=np.float32)
        for indices in self._split_batches(prompts):
            batch = [prompts[index] for index in indices]
            batch_states = [states[index] for index in indices] if states else []
            with self._run_step():
                plan, hidden = self._run_prefill(batch, precision, self._lower_layers, batch_states)
                dtype = self._get_layers(precision.decision).kernel.dtype
                logits[indices] = self._apply_head(plan, hidden, dtype).cpu().numpy()
        return logits

    @torch.inference_mode()
    def compute_next_token_logits(
        self, generations: Sequence[GenerationState], precision: PrecisionConfig
    ) -> np.ndarray:
        waiting = [generation for generation in generations if generation.kv_cache is None]
        for indices in self._split_batches([generation.prompt for generation in waiting]):
            self._create_kv_caches([waiting[index] for index in indices], precision)
        with self._run_step():
            token_ids: list[int] = []
            positions: list[int] = []
            views = []
            last_indices = []
            for generation in generations:
                new_ids = generation.token_ids[generation.computed_token_count :]
                start = len(generation.prompt) + generation.computed_token_count
                token_ids += new_ids
                positions += range(start, start + len(new_ids))
                views += generation.kv_cache.get_views(range(start, start + len(new_ids)))
                last_indices.append(len(token_ids) - 1)
            layers = self._get_layers(precision.reply)
            hidden = self._embed_tokens(token_ids).to(self._device)
            hidden = decode_tokens(layers, hidden, self._compute_rotary_embedding(positions), views)
            logits = layers.compute_vocabulary_logits(self._config.apply_norm(hidden[last_indices], self._final_norm))
        for generation in generations:
            generation.computed_token_count = len(generation.token_ids)
        return logits.cpu().numpy()

    @torch.inference_mode()
    def measure_activation_scales(self, prompts: Sequence[Prompt]) -> dict[str, np.ndarray]:
        observer = ActivationObserver(self._get_layers("full").kernel)
        layers = self._layers_by_precision["observed"] = self._create_layers(observer)
        # The template prefix runs at the decision token's precision, so its outliers are not observed.
        self.compute_head_logits(prompts, PrecisionConfig("observed", "observed", "full", "full"), ())
        self._activation_scales = layers.collect_activation_scales()
        self.prepare_weights(FULL_PRECISION)
        return {name: scales.numpy() for name, scales in self._activation_scales.items()}

    def _split_batches(self, prompts: Sequence[Prompt]) -> Iterator[list[int]]:
        return split_by_tokens([Example(prompt) for prompt in prompts], get_token_budget(self._device), shared=True)

    @contextmanager
    def _run_step(self) -> Iterator[None]:
        """Hold the lock for one batch or one decoding step only, so that a long job does not block other threads."""
        with self._lock, limit_threads_to_idle_cores():
            start_time = time.perf_counter()
            yield
            self._compiler.record_runtime(time.perf_counter() - start_time, self._layers_by_precision.values())

    def _create_kv_caches(self, generations: list[GenerationState], precision: PrecisionConfig) -> None:
        """Continue the prefill from the decision layer to the last layer, and move its result to `kv_cache`."""
        states = [generation.prefill_state for generation in generations]
        if self._upper_layers:
            with self._run_step():
                prompts = [generation.prompt for generation in generations]
                self._run_prefill(prompts, precision, self._upper_layers, states)
        for generation, state in zip(generations, states, strict=True):
            keys_values = [tensor for block in state.blocks.values() for tensor in block.keys_values]
            generation.kv_cache = SequenceKVCache(keys_values)
            state.blocks.clear()

    def _get_layers(self, precision: str) -> DecoderLayers:
        precision = self._precisions.resolve_precision(precision)
        if precision not in self._layers_by_precision:
            kernel = create_kernel(precision, self._precisions.get_dtype(precision), self._device)
            layers = self._create_layers(kernel)
            layers.is_resident = self._only_resident_precision in (None, precision)
            self._layers_by_precision[precision] = layers
            self._compiler.attach_stages(layers)
        return self._layers_by_precision[precision]

    def _create_layers(self, kernel: LinearKernel) -> DecoderLayers:
        return DecoderLayers(self._weights, self._activation_scales, self._config, kernel)

    def _embed_tokens(self, token_ids: Sequence[int]) -> Tensor:
        """Look up a short sequence that may contain added tokens."""
        added = self._added_embeddings
        return torch.stack([added[token] if token in added else self._embeddings[token].float() for token in token_ids])

    def _compute_rotary_embedding(self, positions: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the cosines and the signed sines, each [tokens, 1, head_dim]."""
        trained = self._weights.trained
        angles = torch.from_numpy(np.array(positions, dtype=np.float32))[:, None, None] * trained["rope.frequencies"]
        cos = angles.cos().mul_(trained["rope.scale"]).to(self._device)
        sin = angles.sin().mul_(trained["rope.scale"]).to(self._device)
        return torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)

    def _create_token_group(
        self, layers: DecoderLayers, hidden: Tensor, positions: Sequence[int], spans: list[Span], first_slot: int
    ) -> _TokenGroup:
        attention_plan = plan_attention(spans, first_slot, layers.kernel.dtype, self._device)
        hidden = hidden.to(self._device, torch.float32)
        return _TokenGroup(layers, hidden, self._compute_rotary_embedding(positions), attention_plan)

    def _run_layers(self, groups: list[_TokenGroup], layer_range: range, cached: Sequence[KVBlock]) -> KVBlock:
        """Run `groups` through `layer_range`, and return the states of all slots: `cached`, then `groups`."""
        scale = self._config.head_dim**-0.5
        chunk_size = self._precisions.mlp_token_count
        all_keys_values = []
        for offset, layer_index in enumerate(layer_range):
            group_weights = [group.layers.get_layer(layer_index) for group in groups]
            projections = [
                group.layers.project_qkv(weights.qkv, group.hidden, *group.rotary_embedding)
                for group, weights in zip(groups, group_weights, strict=True)
            ]
            cached_keys_values = [block.keys_values[offset] for block in cached]
            keys_values = torch.cat([*cached_keys_values, *(new_keys_values for _, new_keys_values in projections)])
            all_keys_values.append(keys_values)
            for group, weights, (queries, _) in zip(groups, group_weights, projections, strict=True):
                attended = compute_attention(queries, keys_values, group.attention_plan, scale).contiguous()
                outputs: list[Tensor] = []
                for chunk in zip(group.hidden.split(chunk_size), attended.split(chunk_size), strict=True):
                    yield_to_scheduler()
                    outputs += group.layers.apply_output_and_mlp(weights.output, *chunk)
                group.hidden = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        hidden = torch.cat([*(block.hidden for block in cached), *(group.hidden for group in groups)])
        return KVBlock(tuple(all_keys_values), hidden)

    def _get_prefix_block(self, prefix_ids: TokenIds, precision: PrecisionConfig, layer_range: range) -> KVBlock:
        """Return the states of the template prefix, which is the same in every prompt."""
        layers = self._get_layers(precision.prefix)
        key = layers.kernel.precision, layer_range.start
        if key not in self._prefix_blocks:
            if layer_range.start:
                hidden = self._get_prefix_block(prefix_ids, precision, self._lower_layers).hidden
            else:
                hidden = self._embed_tokens(prefix_ids)
            group = self._create_token_group(layers, hidden, range(len(prefix_ids)), [Span(len(prefix_ids))], 0)
            self._prefix_blocks[key] = self._run_layers([group], layer_range, [])
        return self._prefix_blocks[key]

    def _run_prefill(
        self, prompts: list[Prompt], precision: PrecisionConfig, layer_range: range, states: list[PrefillState]
    ) -> tuple[PrefillPlan, Tensor]:
        """Run `prompts` through `layer_range`, update the cache and `states`, and return every slot's hidden state."""
        namespace = _get_cache_namespace(precision, layer_range)
        plan = build_prefill_plan(prompts, lambda block_hash: self.prefix_cache.get((namespace, block_hash)))
        cached = [self._get_prefix_block(prompts[0].prefix_ids, precision, layer_range), *plan.cached_blocks.values()]
        if layer_range.start:
            lower_hidden = torch.cat([state.blocks[0].hidden for state in states])
            offsets = np.array(list(accumulate(map(len, prompts), initial=0)))
            prompt_hidden = lower_hidden[(offsets[plan.prompt_indices] + plan.positions).tolist()]
            decision_hidden = lower_hidden[(offsets[1:] - 1).tolist()]
        else:
            prompt_hidden = self._embeddings[torch.tensor(plan.token_ids, dtype=torch.long)]
            decision_hidden = self._embed_tokens([prompts[0].decision]).repeat(len(prompts), 1)
        groups = self._group_by_precision(prompts, precision, plan, prompt_hidden, decision_hidden)
        result = self._run_layers(groups, layer_range, cached)

        if self.prefix_cache.max_bytes:
            blocks = {
                (namespace, block_hash): plan.cached_blocks.get(block_hash) or self._copy_slots(result, [slots])
                for block_hash, slots in plan.block_slots.items()
            }
            self.prefix_cache.insert_blocks(blocks)
        for index, state in enumerate(states):
            decision_slot = len(result.hidden) - len(prompts) + index
            ranges = [*plan.decision_spans[index].context, (decision_slot, decision_slot + 1)]
            state.blocks[layer_range.start] = self._copy_slots(result, ranges)
        return plan, result.hidden

    def _group_by_precision(
        self,
        prompts: list[Prompt],
        precision: PrecisionConfig,
        plan: PrefillPlan,
        prompt_hidden: Tensor,
        decision_hidden: Tensor,
    ) -> list[_TokenGroup]:
        prompt_layers = self._get_layers(precision.prompt)
        decision_layers = self._get_layers(precision.decision)
        decision_positions = [len(prompt) - 1 for prompt in prompts]
        slot = plan.first_new_slot
        if prompt_layers is decision_layers:  # One group reads the weights once, which dominates a short request.
            hidden = torch.cat([prompt_hidden.float(), decision_hidden])
            spans = plan.prompt_spans + plan.decision_spans
            return [self._create_token_group(prompt_layers, hidden, plan.positions + decision_positions, spans, slot)]
        groups = []
        if plan.token_ids:
            groups.append(
                self._create_token_group(prompt_layers, prompt_hidden, plan.positions, plan.prompt_spans, slot)
            )
        slot += len(plan.token_ids)
        groups.append(
            self._create_token_group(decision_layers, decision_hidden, decision_positions, plan.decision_spans, slot)
        )
        return groups

    def _copy_slots(self, block: KVBlock, ranges: Sequence[Range]) -> KVBlock:
        slots = torch.cat([torch.arange(start, end, device=self._device) for start, end in ranges])
        keys_values = tuple(tensor.index_select(0, slots) for tensor in block.keys_values)
        return KVBlock(keys_values, block.hidden.index_select(0, slots))

    def _apply_head(self, plan: PrefillPlan, hidden: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in self._heads_by_dtype:
            head = self._heads_by_dtype[dtype] = copy.deepcopy(self._head)
            if isinstance(head, PooledHead):
                head.projection.data = head.projection.data.to(dtype)
        head = self._heads_by_dtype[dtype]
        offset = min(start for ranges in plan.input_ranges for start, _ in ranges)  # Skip the instruction's slots.
        normed = self._config.apply_norm(hidden[offset:], self._final_norm).to(dtype)
        input_ranges = [[(start - offset, end - offset) for start, end in ranges] for ranges in plan.input_ranges]
        pooling_indices = PoolingIndices.from_ranges(input_ranges, self._device)
        return head(head.compute_features(normed[-len(input_ranges) :], normed, pooling_indices))


def _get_cache_namespace(precision: PrecisionConfig, layer_range: range) -> str:
    return f"{precision.name} {layer_range.start}"
