"""The process that compiles layers. It exits with its parent, and imports torch only once it has the cache's lock."""

import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from filelock import FileLock

from finetune.utils.processes import kill_process_tree, wait_for_exit


def _exit_with_parent(parent_pid: int) -> None:
    wait_for_exit(parent_pid)
    kill_process_tree(os.getpid())


def main() -> None:
    parent_pid, cache_directory, niceness, request_json = sys.argv[1:]
    threading.Thread(target=_exit_with_parent, args=(int(parent_pid),), daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(int(niceness))
    # A killed C++ compiler leaves truncated files, which torch's shared cache would later take for finished ones.
    build_directory = Path(cache_directory, ".decision-tokens-build")
    with FileLock(Path(cache_directory, ".lock")):
        shutil.rmtree(build_directory, ignore_errors=True)
        build_directory.mkdir(exist_ok=True)
        tempfile.tempdir = os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(build_directory)
        try:
            from finetune.inference.runtime.compilation import compile_packages

            compile_packages(request_json)
        finally:
            shutil.rmtree(build_directory, ignore_errors=True)


if __name__ == "__main__":
    main()
