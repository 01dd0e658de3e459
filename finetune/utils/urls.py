"""URL parsing, and the constants that the server and its clients share."""

from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from finetune.errors import InputError

DEFAULT_URL = "http://127.0.0.1:8000"
API_KEY_VARIABLE = "DECISION_TOKENS_API_KEY"
MAX_ROWS = 4096


@lru_cache(maxsize=64)
def is_loopback(url: str) -> bool:
    """Return whether the host of `url` is `localhost` or a loopback IP address."""
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def parse_server_url(url: str) -> str:
    """Return `url` without a trailing `/` or `/v1`. Raise `InputError` unless it is an HTTP or HTTPS URL."""
    if not url.lower().startswith(("http://", "https://")):
        raise InputError(f"the URL must start with http:// or https://, as in {DEFAULT_URL}, got {url!r}.")
    return url.rstrip("/").removesuffix("/v1")
