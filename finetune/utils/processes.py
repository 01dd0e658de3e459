"""Starting helper processes, and ending process trees on any operating system."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

import finetune

_POLL_INTERVAL_SECONDS = 0.05


def start_module(
    module_name: str, arguments: Sequence[str], output: IO[bytes] | int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    """Run a module of this package in a new session, with this process's PID as its first argument."""
    # -P and PYTHONPATH: import this very package, and nothing from the current directory.
    import_paths = filter(None, [str(Path(finetune.__file__).parents[1]), os.environ.get("PYTHONPATH")])
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module_name, str(os.getpid()), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)},
        start_new_session=True,
    )


def wait_for_exit(pid: int) -> None:
    """Block until the process has exited. `psutil.Process.wait` would also wait for its parent to reap it."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_INTERVAL_SECONDS)


def kill_process_tree(pid: int) -> None:
    """Kill a process and its descendants. `pid` may be the caller's own."""
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        process = psutil.Process(pid)
        if pid != os.getpid():
            process.suspend()  # so that it starts no child after they have been listed
        for child in process.children():
            kill_process_tree(child.pid)
        process.kill()


def kill_child(process: subprocess.Popen[bytes]) -> None:
    """Kill a child's process tree if the child is still running, and reap it."""
    if process.poll() is None:
        kill_process_tree(process.pid)
        process.wait()
