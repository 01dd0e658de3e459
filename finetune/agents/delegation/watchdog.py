"""A process that stops the check and rolls back a delegated task if its parent is killed."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from finetune.agents.delegation.backup import Backup
from finetune.utils.processes import kill_process_tree, wait_for_exit


def main() -> None:
    parent_pid, backup_directory = sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals all of a service's processes at once
    wait_for_exit(int(parent_pid))
    backup = Backup.load(Path(backup_directory))
    if backup.check_process:
        check_pid, create_time = backup.check_process
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(check_pid).create_time() == create_time:  # otherwise the PID has been reused
                kill_process_tree(check_pid)
    backup.roll_back()


if __name__ == "__main__":
    main()
