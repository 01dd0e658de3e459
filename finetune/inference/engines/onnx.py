"""The engine for ONNX exports, on onnxruntime. It does not import torch."""

import ctypes
import os
import pathlib
from collections.abc import Iterator, Sequence
from weakref import WeakSet

import numpy as np

from finetune.checkpoint.format import ONNX_MODEL, Checkpoint
from finetune.data.batching import batch_by_length, pad_token_ids
from finetune.errors import InputError
from finetune.inference.engines.base import Engine, GenerationState, PrecisionConfig, PrefillState
from finetune.text.tokenization import Prompt
from finetune.utils.forking import create_fork_safe_lock
from finetune.utils.preemption import yield_to_scheduler

# On import, onnxruntime starts a thread that uploads telemetry. A forked child waits for that thread forever at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime  # noqa: E402

_TOKEN_BUDGET = 2048
_ARENAS: list[onnxruntime.OrtArenaCfg] = []
_SESSIONS: WeakSet[onnxruntime.InferenceSession] = WeakSet()


def _leak_inherited_sessions() -> None:
    """A session's destructor joins its threads, which never returns in a forked child. Running it still works."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # a global list would be cleared at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_sessions)


def open_session(path: pathlib.Path, device: str, arena_mb: int | None = None) -> onnxruntime.InferenceSession:
    """Open the ONNX model at `path` on `device`.

    `arena_mb` limits working memory. All CPU sessions of a process share one arena, which keeps the first limit.

    Raises:
        InputError: If onnxruntime has no execution provider for `device`.
    """
    has_gpu = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if device not in ("auto", "cpu") and not (device == "cuda" and has_gpu):
        raise InputError(f"onnxruntime cannot use --device {device} here. Use cpu, or cuda with onnxruntime-gpu.")
    options = onnxruntime.SessionOptions()
    provider = "CPUExecutionProvider"
    provider_options = {}
    if has_gpu and device != "cpu":
        provider = "CUDAExecutionProvider"
        provider_options = {"gpu_mem_limit": (arena_mb << 20) + path.stat().st_size} if arena_mb else {}
    elif arena_mb:
        if not _ARENAS:
            allocator_type = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
            memory_info = onnxruntime.OrtMemoryInfo("Cpu", allocator_type, 0, onnxruntime.OrtMemType.DEFAULT)
            _ARENAS.append(onnxruntime.OrtArenaCfg({"max_mem": arena_mb << 20}))
            onnxruntime.create_and_register_allocator(memory_info, _ARENAS[0])
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    session = onnxruntime.InferenceSession(path, options, providers=[(provider, provider_options)])
    _SESSIONS.add(session)
    return session


class OnnxEngine(Engine):
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        paths = {name: checkpoint.get_file_path(name) for name in checkpoint.files if name.startswith(ONNX_MODEL)}
        self._session = open_session(paths[ONNX_MODEL], device)
        self._lock = create_fork_safe_lock()  # A fork must not happen while a run holds the allocator's mutex.
        self.costs = {}

    def compute_head_logits(
        self, prompts: Sequence[Prompt], precision: PrecisionConfig, states: Sequence[PrefillState]
    ) -> np.ndarray:
        outputs: dict[int, np.ndarray] = {}
        for indices in batch_by_length(prompts, _TOKEN_BUDGET):
            yield_to_scheduler()
            batch = [prompts[index] for index in indices]
            inputs = {
                "input_ids": pad_token_ids([prompt.ids for prompt in batch])[0],
                "body_start": [len(prompt.prefix_ids) + len(prompt.instruction) for prompt in batch],
                "decision_index": [len(prompt) - 1 for prompt in batch],
            }
            feed = {entry.name: np.array(inputs[entry.name], dtype=np.int64) for entry in self._session.get_inputs()}
            with self._lock:
                arrays = self._session.run(None, feed)  # Graphs of formats 1 to 3 have no `features` output.
            outputs.update(zip(indices, np.concatenate(arrays, axis=1), strict=True))
        return np.stack([outputs[index] for index in range(len(prompts))])

    def compute_next_token_logits(
        self, generations: Sequence[GenerationState], precision: PrecisionConfig
    ) -> Iterator[np.ndarray]:
        raise InputError("an ONNX export ends at the decision layer, and cannot reply. Load the checkpoint instead.")
