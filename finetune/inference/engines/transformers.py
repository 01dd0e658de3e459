"""The engine for any architecture and any number of GPUs, on transformers and bitsandbytes."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.checkpoint.format import Checkpoint
from finetune.inference.engines import batched_decoding
from finetune.inference.engines.base import (
    FULL_PRECISION,
    PRECISION_CONFIGS,
    Engine,
    GenerationState,
    PrecisionConfig,
    PrefillState,
)
from finetune.inference.engines.prefill_reuse import record_lower_layers, supports_prefill_reuse
from finetune.model.decision_model import DecisionModel
from finetune.model.device import DevicePrecisions, disable_cudnn_attention, get_token_budget
from finetune.model.lora import merge_lora
from finetune.model.packing import Batch, Example, split_by_tokens
from finetune.model.threads import limit_threads_to_idle_cores
from finetune.model.weights import restore_model
from finetune.text.tokenization import Prompt
from finetune.utils.forking import create_fork_safe_lock
from finetune.utils.preemption import set_preemption_callback, yield_to_scheduler

_DECODE_BATCH_TOKEN_BUDGET = 4096  # Above the optimum for prefill, because the batch then shares every decoding step.


class TransformersEngine(Engine):
    def __init__(
        self,
        checkpoint: Checkpoint,
        base_directory: Path,
        weights: dict[str, Tensor],
        device: torch.device,
        use_device_map: bool,
        fits_fp32: bool = True,
    ) -> None:
        self._checkpoint = checkpoint
        self._restore_model = partial(restore_model, checkpoint, base_directory, weights)
        self._use_device_map = use_device_map  # accelerate may offload weights, and wraps each layer's `forward`.
        self._device_map = "auto" if use_device_map else {"": device}
        self._precisions = DevicePrecisions(device, weights["token_rows"].shape[1], fits_fp32)
        self._token_budget = get_token_budget(device)
        self.precision_configs = tuple(PRECISION_CONFIGS.values())
        self.costs = self._precisions.estimate_costs(has_int8_kernel=False)
        if checkpoint.base.bits:  # A QLoRA adapter was trained on the quantized base model, so that is never changed.
            self.costs = self.costs if device.type == "cuda" else {}
            self.precision_configs = (FULL_PRECISION, *(PRECISION_CONFIGS[name] for name in self.costs))
        self._models: dict[str, DecisionModel] = {}
        self.device_type = device.type
        self._lock = create_fork_safe_lock()  # Reentrant, since a preemption callback may call the engine.

    def prepare_weights(self, precision: PrecisionConfig) -> None:
        required = {self._precisions.resolve_precision(name) for name in (precision.prompt, precision.decision)}
        self._models = {name: model for name, model in self._models.items() if name in required}

    def _get_model(self, precision: str) -> DecisionModel:
        precision = self._precisions.resolve_precision(precision)
        if precision not in self._models:
            bits = self._checkpoint.base.bits or {"int8": 8, "nf4": 4}.get(precision)
            model = self._restore_model(self._precisions.get_dtype(precision), self._device_map, bits)
            if not bits and not self._use_device_map:
                merge_lora(model.layers)
            self._models[precision] = model
        return self._models[precision]

    @torch.no_grad()
    def compute_head_logits(
        self, prompts: Sequence[Prompt], precision: PrecisionConfig, states: Sequence[PrefillState]
    ) -> np.ndarray:
        examples = [Example(prompt) for prompt in prompts]
        logits = np.empty((len(prompts), self._checkpoint.output_count), dtype=np.float32)
        with self._lock, disable_cudnn_attention():
            model = self._get_model(precision.prompt)
            unquantized_model = self._get_model(precision.decision)
            records_prefill = bool(states) and self._can_reuse_prefill(model, precision)
            for indices in split_by_tokens(examples, self._token_budget, model.packs_sequences):
                yield_to_scheduler()
                batch = model.build_batch([examples[index] for index in indices])
                # Preemption is disabled because another request would run with this batch's hooks.
                with ExitStack() as hooks, set_preemption_callback(None), limit_threads_to_idle_cores():
                    if records_prefill:
                        batch_prompts = [prompts[index] for index in indices]
                        batch_states = [states[index] for index in indices]
                        hooks.enter_context(record_lower_layers(model, batch, batch_prompts, batch_states))
                    if unquantized_model is not model:
                        mask = _create_full_precision_mask(batch, len(prompts[0].prefix_ids))
                        _register_full_precision_hooks(model, unquantized_model, mask, hooks)
                    (hidden,), _ = model.run_layers(batch, [model.decision_layer])
                    logits[indices] = model.head(model.compute_features(hidden, batch, model.head)).cpu().numpy()
        return logits

    @torch.no_grad()
    def compute_next_token_logits(
        self, generations: Sequence[GenerationState], precision: PrecisionConfig
    ) -> list[np.ndarray]:
        token_budget = max(self._token_budget, _DECODE_BATCH_TOKEN_BUDGET)
        context_length = self._checkpoint.prompt_format.context_length
        with self._lock, disable_cudnn_attention(), limit_threads_to_idle_cores():
            model = self._get_model(precision.reply)
            model.restore_default_attention()
            return batched_decoding.compute_next_token_logits(model, generations, token_budget, context_length)

    def _can_reuse_prefill(self, model: DecisionModel, precision: PrecisionConfig) -> bool:
        has_same_dtype = self._precisions.get_dtype(precision.prompt) == self._precisions.get_dtype(precision.reply)
        can_reply = bool(self._checkpoint.architecture.reply_labels)
        return can_reply and has_same_dtype and not self._use_device_map and supports_prefill_reuse(model)


def _create_full_precision_mask(batch: Batch, prefix_length: int) -> Tensor:
    """Return a mask like `input_ids` that is True for the template prefix and the decision tokens."""
    input_ids = batch.inputs["input_ids"]
    default_positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    mask = (batch.inputs.get("position_ids", default_positions) < prefix_length).flatten()
    mask[[decision_index for _, decision_index in batch.input_ranges]] = True
    return mask.view_as(input_ids)


def _register_full_precision_hooks(
    model: DecisionModel, unquantized_model: DecisionModel, mask: Tensor, hooks: ExitStack
) -> None:
    """Make each quantized module of `model` recompute the tokens in `mask` with its unquantized counterpart."""

    def recompute_tokens(unquantized_module: nn.Module, _module: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.shape[:-1] == mask.shape:  # An MoE expert receives a subset of tokens, which `mask` cannot index.
            output[mask] = unquantized_module(inputs[0][mask]).to(output)

    for name, module in model.layers.named_modules():
        if type(module).__module__.startswith("bitsandbytes"):
            name = name.removesuffix(".base_layer")  # The LoRA wrapper, since the unquantized model may be merged.
            hook = partial(recompute_tokens, unquantized_model.layers.get_submodule(name))
            hooks.enter_context(model.layers.get_submodule(name).register_forward_hook(hook))
