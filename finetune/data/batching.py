"""Batching and padding of rows and token sequences, without torch."""

from collections.abc import Iterable, Iterator, Sequence, Sized

import numpy as np

from finetune.schema.row import Row


def batch_rows(rows: Iterable[Row], max_rows: int, max_characters: int) -> Iterator[list[Row]]:
    """Group `rows` in order, yielding each batch before the next row is read.

    Args:
        rows: Any iterable, such as a stream from a pipe.
        max_rows: Maximum row count of a batch.
        max_characters: A batch ends with the row that takes its instructions and inputs past this total.
    """
    batch: list[Row] = []
    character_count = 0
    for row in rows:
        batch.append(row)
        character_count += len(row.instruction) + len(row.input)
        if len(batch) == max_rows or character_count > max_characters:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch


def batch_by_length(sequences: Sequence[Sized], max_tokens: int) -> Iterator[list[int]]:
    """Yield indices into `sequences`, longest first, in batches of at most `max_tokens` tokens after padding.

    A sequence longer than `max_tokens` forms a batch of one.
    """
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    start = 0
    while start < len(order):
        batch_size = max(1, max_tokens // len(sequences[order[start]]))
        yield order[start : start + batch_size]
        start += batch_size


def pad_token_ids(sequences: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return right-padded token ids and their attention mask, both int64 of shape (batch, max length)."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    token_ids = np.zeros(mask.shape, dtype=np.int64)
    token_ids[mask] = np.concatenate(sequences)
    return token_ids, mask.astype(np.int64)
