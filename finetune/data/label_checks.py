"""Detection of likely labelling mistakes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import combinations

from finetune.schema.row import Row

_NUMERIC_PART = re.compile(r"(?<=\[)[-+]|[0-9]")


def find_similar_labels(counts: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return pairs of labels that differ by a typo, the rarer first. Different digits or signs are not a typo."""
    # Names within one edit or transposition share a one-letter deletion, which avoids comparing all pairs.
    buckets: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for label in counts:
        letters = re.sub(r"[\W_]", "", label)
        number = "".join(_NUMERIC_PART.findall(label))
        deletions = [letters[:index] + letters[index + 1 :] for index in range(len(letters))]
        for variant in (letters, *deletions):
            buckets[variant, number].add(label)
    pairs: set[tuple[str, str]] = set()
    for labels in buckets.values():
        by_frequency = sorted(labels, key=lambda label: (counts[label], label))
        pairs.update(combinations(by_frequency[-20:], 2))
    return sorted(pair for pair in pairs if SequenceMatcher(None, pair[0][1:-1], pair[1][1:-1]).ratio() >= 0.7)


def find_conflicting_duplicates(rows: Sequence[Row]) -> list[str]:
    """Return a warning for each row whose prompt an earlier row has with a different label."""
    warnings = []
    first_rows: dict[int, Row] = {}
    for row in rows:
        if not row.label and not row.out_of_scope:
            continue
        first_row = first_rows.setdefault(row.digest, row)
        if first_row.label != row.label:
            warnings.append(
                f"{row.location}: conflicting duplicate: {_format_label(row)} here, but "
                f"{_format_label(first_row)} at {first_row.location}. Keep one."
            )
    return warnings


def _format_label(row: Row) -> str:
    return "out of scope" if row.out_of_scope else row.label
