"""CUDA graphs, captured for the batch shapes that recur, and the buckets that make shapes recur."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.inference.runtime.cuda_linear import compute_relative_error
from finetune.model.varlen_attention import VarlenSizes

logger = logging.getLogger(__name__)

MAX_GRAPH_COUNT = 256
TOKEN_ALIGNMENT = 32  # An int8 matmul on CUDA needs more than 16 rows
_CAPTURE_LOCK = threading.Lock()  # torch allows one capture at a time in a process.


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def select_bucket(sizes: VarlenSizes) -> VarlenSizes:
    """Return the static sizes of the graph that runs a batch of `sizes`.

    Tokens cost matrix products, so they have four buckets per doubling. The other sizes only cost empty thread
    blocks and copies, so they have one.
    """
    token_count = round_up(sizes.token_count, max(TOKEN_ALIGNMENT, round_up_to_power_of_two(sizes.token_count) // 8))
    return VarlenSizes(
        token_count,
        round_up_to_power_of_two(max(sizes.sequence_count, 4)),
        round_up_to_power_of_two(max(sizes.key_count, 2 * token_count, 256)),
        round_up_to_power_of_two(sizes.max_query_length),
    )


class GraphCache:
    """Runs functions that read and write static buffers only. A key's second call captures it, and later ones replay.

    On a CPU, a replay calls the captured function again, so that a value missing from the key gives a wrong result
    there too.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.is_enabled = True
        self.replay_count = 0
        self.clear()

    def __len__(self) -> int:
        return len(self._replays)

    def clear(self) -> None:
        """Drop the graphs. This is required when a tensor that they read is freed."""
        self._seen_keys: set[Hashable] = set()
        self._replays: dict[Hashable, Callable[[], None]] = {}
        # No tensor from a capture outlives it, so all graphs can share one memory pool and replay in any order.
        self._memory_pool: Any = torch.cuda.graph_pool_handle() if self._stream else None

    def run(self, key: Hashable, function: Callable[[], None], outputs: Sequence[Tensor]) -> None:
        """Run `function`, or replay the graph of an earlier function with the same `key`.

        Args:
            key: Identifies everything that `function` depends on, except the contents of its buffers.
            function: Must be idempotent.
            outputs: The buffers that it writes. A new graph is kept only if it reproduces their contents.
        """
        if key in self._replays:
            self.replay_count += 1
            self._replays[key]()
            return
        function()
        if not self.is_enabled or len(self) >= MAX_GRAPH_COUNT:
            return
        if key not in self._seen_keys:
            self._seen_keys.add(key)
            return
        expected = torch.cat(list(outputs))
        try:
            replay = self._capture_graph(function)
            for output in outputs:
                output.zero_()
            replay()
            # An overflow in fp16 is not the graph's fault, and the margin check recomputes its row.
            if (
                compute_relative_error(torch.cat(list(outputs)).nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0))
                > 0.01
            ):
                raise RuntimeError("the replay differs from eager execution")
            self._replays[key] = replay
        except RuntimeError as error:
            self.is_enabled = False
            logger.warning("CUDA graph capture failed, so new batch shapes run without graphs: %s", error)
            function()

    def _capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        if self._stream is None:
            return function
        self._stream.wait_stream(torch.cuda.current_stream())
        # The outer stream context restores the current stream even if ending the capture raises.
        with _CAPTURE_LOCK, torch.cuda.stream(self._stream):
            function()  # Creates this stream's cuBLAS workspace outside the capture.
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local")
            # A capture creates tensors for the random generator, which captures outside inference mode update.
            with torch.inference_mode(False), capture, torch.inference_mode():
                function()
        return graph.replay
