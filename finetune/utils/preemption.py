"""Cooperative preemption: points in a long forward pass where the caller's scheduler may run on the same thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CALLBACK: ContextVar[Callable[[], None] | None] = ContextVar("preemption_callback", default=None)


@contextmanager
def set_preemption_callback(callback: Callable[[], None] | None) -> Iterator[None]:
    """Run `callback` at each preemption point in the block. It may use the same engine, or raise to cancel the pass."""
    token = _CALLBACK.set(callback)
    try:
        yield
    finally:
        _CALLBACK.reset(token)


def is_preemptible() -> bool:
    """Return whether a preemption callback is set."""
    return _CALLBACK.get() is not None


def yield_to_scheduler() -> None:
    """Run the preemption callback, if one is set. The callback itself is not preempted."""
    if callback := _CALLBACK.get():
        with set_preemption_callback(None):
            callback()
