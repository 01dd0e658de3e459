"""The exception for invalid user input, and helpers that format its messages."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid data, options or files. The message names the location, the cause and the fix."""


def suggest_match(word: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean X?" for the candidate closest to `word`, or "" if none is similar."""
    matches = get_close_matches(word, list(candidates), n=1, cutoff=0.7)
    return f" Did you mean {matches[0]}?" if matches else ""


def format_list(items: Sequence[str], max_items: int = 12) -> str:
    """Join the first `max_items` items with commas, and append the count of the rest."""
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix


def format_single_line(text: str) -> str:
    """Replace each non-printable character of `text` with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_excerpt(text: str, max_characters: int = 60) -> str:
    """Return `text` truncated to `max_characters`, quoted, and with control characters escaped."""
    return repr(text if len(text) <= max_characters else text[:max_characters] + "...")


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to an error with the install command for `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'This feature requires {error.name}. Run: pip install "decision-tokens[{extra}]"'
        ) from None
