"""Private transformers APIs. Tests check each, so that an upgrade which changes one fails clearly."""

from typing import Any


def get_attention_implementation(model: Any) -> str:
    return str(model.config._attn_implementation)


def set_attention_implementation(model: Any, name: str) -> None:
    """Unlike `set_attn_implementation`, this is cheap enough to call for every batch."""
    model.config._attn_implementation = name


def disable_data_parallel(arguments: Any) -> None:
    """`DataParallel` cannot split a packed batch. torchrun uses several GPUs."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def get_control_token_markers() -> str:
    """Return the characters that the decision pipeline puts around an option that spells a special token."""
    from transformers.utils.chat_template_utils import _CONTROL_TOKEN_END, _CONTROL_TOKEN_START

    return _CONTROL_TOKEN_START + _CONTROL_TOKEN_END
