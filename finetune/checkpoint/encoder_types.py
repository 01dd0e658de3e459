"""The `model_type`s that are bidirectional encoders."""

from collections.abc import Mapping
from typing import Any

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet", "distilbert", "modernbert", "electra")
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")


def is_encoder_config(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ENCODER_TYPES and not config.get("is_decoder")


def get_position_offset(config: Mapping[str, Any]) -> int:
    """Return the position id of the first token. RoBERTa and its relatives start after the padding index."""
    return int(config.get("pad_token_id", 1)) + 1 if config["model_type"] in _POSITIONS_AFTER_PADDING else 0
