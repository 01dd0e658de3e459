"""The prefix cache: an LRU cache of blocks of up to 128 tokens, keyed by a hash of all tokens up to the block's end."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass
from hashlib import blake2b

from torch import Tensor

from finetune.text.tokenization import TokenIds

BLOCK_SIZE = 128

CacheKey = tuple[str, bytes]
"""A namespace, which identifies the precision and the layer range, and a block hash."""


@dataclass(frozen=True, slots=True)
class KVBlock:
    """The result of running consecutive tokens through a range of layers."""

    keys_values: tuple[Tensor, ...] | Tensor
    """[tokens, 2 * num_key_value_heads, head_dim] for each layer."""
    hidden: Tensor
    """Output of the last of those layers, which pooling and the higher layers read."""

    @property
    def bytes(self) -> int:
        """The size of a full block, which for a partial block also covers its Python overhead."""
        return BLOCK_SIZE * sum(tensor.nbytes for tensor in (*self.keys_values, self.hidden)) // len(self.hidden)


def split_into_blocks(parent_hash: bytes, token_ids: TokenIds) -> list[tuple[bytes, TokenIds]]:
    """Return the hash and the tokens of each block. The hash is cryptographic, so a request cannot forge a hit."""
    blocks = []
    for start in range(0, len(token_ids), BLOCK_SIZE):
        block_ids = token_ids[start : start + BLOCK_SIZE]
        parent_hash = blake2b(parent_hash + array("i", block_ids).tobytes(), digest_size=16).digest()
        blocks.append((parent_hash, block_ids))
    return blocks


class PrefixCache:
    """Holds at most `max_bytes`. The server exports `bytes`, `hits`, `misses` and `fragmentation` by name."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = self.hits = self.misses = 0
        self._token_count = 0
        self._blocks: OrderedDict[CacheKey, KVBlock] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, key: CacheKey) -> bool:
        return key in self._blocks

    @property
    def fragmentation(self) -> float:
        """The fraction of `bytes` that partial blocks leave unused."""
        capacity = len(self._blocks) * BLOCK_SIZE
        return max(0.0, 1 - self._token_count / capacity) if capacity else 0.0

    def get(self, key: CacheKey) -> KVBlock | None:
        """Return the block for `key`, or None, and count the hit or miss."""
        block = self._blocks.get(key)
        self.hits += block is not None
        self.misses += block is None
        return block

    def insert_blocks(self, blocks: dict[CacheKey, KVBlock]) -> None:
        """Insert or refresh `blocks`. Later blocks are evicted first, since fewer prompts share them."""
        for key, block in reversed(blocks.items()):
            if key not in self._blocks:
                self._update_usage(block, 1)
            self._blocks[key] = block
            self._blocks.move_to_end(key)
        while self.bytes > self.max_bytes:
            _, evicted_block = self._blocks.popitem(last=False)
            self._update_usage(evicted_block, -1)

    def _update_usage(self, block: KVBlock, sign: int) -> None:
        self.bytes += sign * block.bytes
        self._token_count += sign * len(block.hidden)

    def clear(self) -> None:
        """Remove all blocks."""
        self._blocks.clear()
        self.bytes = self._token_count = 0
