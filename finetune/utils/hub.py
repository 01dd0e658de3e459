"""Hugging Face Hub settings for model and data set downloads."""


def cap_hub_timeout() -> None:
    """Limit `HF_HUB_ETAG_TIMEOUT` to one day, process-wide. The Hub client overflows above 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
