"""The keys and values of all replies in progress, in one tensor, so that a decoding step is one attention call."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from finetune.model.attention import Range, append_range

PAGE_SLOTS = 64
_INITIAL_PAGE_COUNT = 16


class PageTable:
    """The pages of one sequence. They return to the cache when this object is garbage collected."""

    def __init__(self, free_pages: list[int]) -> None:
        self.pages: list[int] = []
        weakref.finalize(self, free_pages.extend, self.pages)


class PagedKVCache:
    """`keys_values` is [layers, slots, 2 * key heads, head size]. Its last slot is scratch space for padding tokens."""

    def __init__(self, layer_count: int, slot_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.keys_values: Tensor = torch.zeros(layer_count, 1, *slot_shape, dtype=dtype, device=device)
        self._free_pages: list[int] = []

    def create_page_table(self) -> PageTable:
        return PageTable(self._free_pages)

    def reserve_slots(self, table: PageTable, token_count: int) -> tuple[Range, ...]:
        """Return the slots of a sequence's first `token_count` tokens. Allocating them may replace `keys_values`."""
        while len(table.pages) * PAGE_SLOTS < token_count:
            if not self._free_pages:
                self._grow_capacity()
            table.pages.append(self._free_pages.pop())
        ranges: tuple[Range, ...] = ()
        for page, position in zip(table.pages, range(0, token_count, PAGE_SLOTS), strict=False):
            start = page * PAGE_SLOTS
            ranges = append_range(ranges, start, start + min(PAGE_SLOTS, token_count - position))
        return ranges

    def _grow_capacity(self) -> None:
        page_count = self.keys_values.shape[1] // PAGE_SLOTS
        added_count = max(page_count // 2, _INITIAL_PAGE_COUNT)
        self.keys_values = torch.nn.functional.pad(self.keys_values, (0, 0, 0, 0, 0, added_count * PAGE_SLOTS))
        self._free_pages.extend(reversed(range(page_count, page_count + added_count)))
