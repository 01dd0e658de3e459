"""A delegated task loses neither the original files nor what a user saves meanwhile."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from finetune.agents.delegation import Delegator
from finetune.agents.delegation.handover import file_editor
from tests.waiting import has_exited, wait_until

DELEGATE_SCRIPT = """
from finetune.agents.delegation import Delegator
from finetune.agents.delegation.handover import file_editor

Delegator(file_editor(lambda *_: "```\\nworker\\n```"), "small", "touch started; sleep 60", log="log").delegate(
    "Fix", ["a", "b", "new"]
)
"""


@pytest.fixture
def project(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"original {name}")
    return tmp_path


def delegate_task(project, worker, check):
    return Delegator(worker, "small", check, log=project / "log", folder=project).delegate("Fix", ["a", "b"])


def answer_with_code(*_):
    return "```\nworker\n```"


def read_all_contents(directory):
    return {path.read_text() for path in directory.rglob("*") if path.is_file()}


def start_delegation(project):
    """Return the delegating process and its descendants, once its check is running."""
    process = subprocess.Popen([sys.executable, "-c", DELEGATE_SCRIPT], cwd=project)
    wait_until((project / "started").exists)
    wait_until(lambda: any('"check_process": [' in path.read_text() for path in project.glob("*/state.json")), 5)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_watchdog_rolls_back_except_for_a_saved_file(project, signal_number):
    process, descendants = start_delegation(project)
    (project / "b").write_text("saved")
    process.send_signal(signal_number)
    process.wait()
    wait_until(lambda: all(map(has_exited, descendants)))
    assert [(project / name).read_text() for name in "ab"] == ["original a", "saved"]
    assert not (project / "new").exists() and "original b" in read_all_contents(project)


def test_backup_survives_killed_processes_and_is_reported(project, caplog):
    process, descendants = start_delegation(project)
    for descendant in descendants:
        descendant.suspend()
    for running_process in (process, *descendants):
        running_process.kill()
    process.wait()
    (backup_directory,) = project.glob(".delegation-*")
    delegate_task(project, lambda _: None, "true")
    assert {"original a", "original b"} <= read_all_contents(backup_directory) and backup_directory.name in caplog.text


@pytest.mark.parametrize(
    "worker", [file_editor(answer_with_code), lambda assignment: assignment.files[0].write_text("worker")]
)
def test_rollback_keeps_a_file_saved_during_the_check(project, worker):
    result = delegate_task(project, worker, "printf saved > b; false")
    assert [(project / name).read_text() for name in "ab"] == ["original a", "saved"]
    assert (result.passed, result.tries) == (False, 1) and str(project / "b") in result.error
    assert "original b" in read_all_contents(result.backup_directory)


@pytest.mark.parametrize("answer", ["```\nworker\n```", "No code."])
def test_delegator_keeps_a_file_saved_during_generation(project, answer):
    def save_and_answer(*_):
        (project / "a").write_text("saved")
        return answer

    assert not delegate_task(project, file_editor(save_and_answer), "true").passed
    assert [(project / name).read_text() for name in "ab"] == ["saved", "original b"]


def test_backup_keeps_every_version_from_a_callable_worker(project):
    versions = iter(["first", "second"])
    result = delegate_task(
        project, lambda assignment: (assignment.files[0].write_text(next(versions)), None)[1], "false"
    )
    assert (project / "a").read_text() == "original a"
    assert {"first", "second"} <= read_all_contents(result.backup_directory)


def test_rollback_restores_a_deleted_file_and_mode_without_the_backup_directory(project):
    (project / "a").chmod(0o700)
    delegate_task(project, lambda assignment: assignment.files[0].unlink(missing_ok=True), "rm -r .delegation-*; false")
    assert (project / "a").read_text() == "original a" and (project / "a").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("check", ["true", "false"])
def test_delegator_leaves_no_backup_and_no_process(project, check):
    children = psutil.Process().children()
    assert delegate_task(project, file_editor(answer_with_code), check).backup_directory is None
    assert sorted(os.listdir(project)) == ["a", "b", "log"] and psutil.Process().children() == children


def test_check_timeout_kills_descendants_without_killpg(project, monkeypatch):
    monkeypatch.delattr(os, "killpg")
    check, worker = "sleep 60 & echo $! > pid; wait", file_editor(answer_with_code)
    delegator = Delegator(worker, "small", check, log=project / "log", folder=project, check_timeout=0.5)
    assert "did not end" in delegator.delegate("Fix", ["a"]).error
    pid = int((project / "pid").read_text())
    wait_until(lambda: pid not in [process.pid for process in psutil.process_iter() if not has_exited(process)])


def test_file_editor_rejects_a_nested_code_fence(project):
    answer = "```markdown\nStart\n```sh\nmake\n```\nEnd\n```"
    result = delegate_task(project, file_editor(lambda *_: answer), "true")
    assert "several code blocks" in result.error and (project / "a").read_text() == "original a"
