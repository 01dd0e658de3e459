"""Early exit in a packed batch: only the tokens of examples with a reply continue above the decision layer.

The hooks are permanent and read the layers' arguments, because activation checkpointing calls each layer again later.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from finetune.model.attention import AttentionGroup


@dataclass(frozen=True)
class ReplyTokenPlan:
    """The attention plan of the leading tokens of a batch, which continue above the decision layer."""

    first_layer_index: int
    attention_plan: list[AttentionGroup]


def register_early_exit_hooks(layers: nn.ModuleList) -> None:
    """Make `layers` follow the `reply_token_plan` keyword argument."""
    for index, layer in enumerate(layers):
        layer.register_forward_pre_hook(partial(_select_reply_tokens, index), with_kwargs=True)
    layers[-1].register_forward_hook(_pad_output, with_kwargs=True)


def _select_reply_tokens(layer_index: int, _layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    plan: ReplyTokenPlan | None = kwargs.get("reply_token_plan")
    if plan is None or layer_index < plan.first_layer_index:
        return None
    token_count = sum(group.token_count for group in plan.attention_plan)
    overrides: dict[str, Any] = {"attention_plan": plan.attention_plan}
    if position_embeddings := kwargs.get("position_embeddings"):
        overrides["position_embeddings"] = tuple(tensor[:, :token_count] for tensor in position_embeddings)
    return (args[0][:, :token_count], *args[1:]), kwargs | overrides


def _pad_output(_layer: nn.Module, _args: Any, kwargs: dict[str, Any], hidden: Tensor) -> Tensor | None:
    """Restore the input length, to which GPT-2 reshapes its output."""
    if "reply_token_plan" not in kwargs:
        return None
    return nn.functional.pad(hidden, (0, 0, 0, kwargs["packed_positions"].shape[1] - hidden.shape[1]))
