"""Groups of dependent rows, which a split keeps together and a confidence bound does not count as independent."""

from collections import Counter
from collections.abc import Hashable, Sequence

from finetune.schema.row import Row

MANY_INSTRUCTIONS = 10


def has_many_instructions(rows: Sequence[Row]) -> bool:
    """Return whether instructions are an open set (documents, rules, tool lists) and not a few recurring tasks."""
    row_counts = Counter(row.instruction for row in rows)
    return len(row_counts) >= MANY_INSTRUCTIONS and max(row_counts.values()) <= len(rows) / 2


def assign_group_ids(rows: Sequence[Row], by_instruction: bool) -> list[int]:
    """Return a group id for each row, numbered from 0 in order of first appearance.

    Rows share an id if they have the same prompt or the same `group`. With `by_instruction`, a row that has no
    `group` is grouped by its instruction.
    """
    parents: dict[Hashable, Hashable] = {}

    def find_root(key: Hashable) -> Hashable:
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    digests = [row.digest for row in rows]
    for row, digest in zip(rows, digests, strict=True):
        group_name = row.group or (row.instruction if by_instruction else "")
        if group_name:
            parents[find_root(digest)] = find_root(group_name)
    group_ids: dict[Hashable, int] = {}
    return [group_ids.setdefault(find_root(digest), len(group_ids)) for digest in digests]
