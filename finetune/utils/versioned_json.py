"""The one reader of stored JSON documents that carry a `format_version`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune.errors import InputError


def read_versioned_json[Result](
    path: Path, max_version: int, parse: Callable[[dict[str, Any]], Result], damaged_fix: str
) -> Result:
    """Read the document at `path` and convert it with `parse`.

    Args:
        max_version: The newest `format_version` that this release reads.
        parse: May raise `KeyError`, `TypeError`, `ValueError` or `AttributeError` for a malformed document.
        damaged_fix: The sentence that tells the user what to do about a malformed document.

    Raises:
        InputError: If the file is unreadable, malformed or from a later release.
    """
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > max_version:
            raise InputError(
                f"{path}: format_version {stored['format_version']} is too new; this release reads up to "
                f"{max_version}. Upgrade decision-tokens."
            )
        return parse(stored)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: the file is damaged ({error!r}). {damaged_fix}") from None
