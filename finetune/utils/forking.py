"""Keeping models usable in the child of `os.fork`, which inherits locks and thread pools but no other thread."""

import concurrent.futures.thread  # noqa: F401  see the registration below
import logging  # noqa: F401
import os
import threading
from itertools import count
from weakref import WeakValueDictionary

_OMP_PAUSE_SOFT = 1

_locks: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_lock_numbers = count()
_held_locks: list[threading.RLock] = []
_fork_lock = threading.RLock()  # guards `_held_locks` when two threads fork at once


def create_fork_safe_lock() -> threading.RLock:
    """Return a reentrant lock that a fork waits for, so that the child inherits no half-finished update.

    A thread that holds two of these locks must acquire the newer one first, as a fork does.
    """
    lock = threading.RLock()
    _locks[next(_lock_numbers)] = lock
    return lock


def _prepare_fork() -> None:
    _fork_lock.acquire()
    for _, lock in sorted(_locks.items(), reverse=True):
        lock.acquire()
        _held_locks.append(lock)
    _stop_openmp_threads()


def _stop_openmp_threads() -> None:
    """GNU OpenMP waits forever for the parent's threads. Without a pool, each process starts its own on demand."""
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().select(prefix="libgomp").lib_controllers:  # torch's and scikit-learn's
        if pause_resources := getattr(library.dynlib, "omp_pause_resource_all", None):
            pause_resources(_OMP_PAUSE_SOFT)


def _release_locks() -> None:
    while _held_locks:
        _held_locks.pop().release()
    _fork_lock.release()


def _initialize_child() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # tokenizers leaves it on if the user set it, and then deadlocks
    _release_locks()


# Later registrations run first. A forward pass may need the locks that `logging` and `concurrent.futures` hold during
# a fork, so those modules are imported above.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=_release_locks, after_in_child=_initialize_child)
