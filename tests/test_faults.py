"""A run that is killed, interrupted, offline or out of disk resumes or says why not, with earlier work intact."""

import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from huggingface_hub import constants, hf_api

from finetune.checkpoint.format import WEIGHTS, Checkpoint
from tests.support import make_rows, write_jsonl


@pytest.fixture
def flags(base, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", make_rows(60))
    steps = "--max_steps", 12, "--save_strategy", "steps", "--save_steps", 1, "--decision_layer", 2
    return "train", "--dataset_path", rows, "--model_name_or_path", base(), *steps, "--output_dir"


def start(*words, **options):
    command = [sys.executable, "-m", "finetune", *map(str, words), "--disable_tqdm", "True"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_run_stopped_during_a_save_resumes(cli, flags, tmp_path, number):
    process = start(*flags, tmp_path / "run", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not (tmp_path / "run/checkpoint-3").exists():
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1] and process.returncode in (130, -signal.SIGKILL)
    assert "unfinished run" in cli(*flags, tmp_path / "run")[2]
    assert (
        cli(*flags, tmp_path / "run", "--resume_from_checkpoint", "True")[0]
        == cli(*flags, tmp_path / "unbroken")[0]
        == 0
    )
    assert Checkpoint.load(tmp_path / "run").files[WEIGHTS] == Checkpoint.load(tmp_path / "unbroken").files[WEIGHTS]


@pytest.mark.parametrize("most_bytes", [20_000, 300_000])  # too small for the weights, and for the optimizer's state
def test_a_write_that_fails_leaves_the_earlier_run(flags, converged_checkpoint, copy_checkpoint, most_bytes):
    earlier, limit = copy_checkpoint(converged_checkpoint), (resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    options = {"preexec_fn": lambda: resource.setrlimit(*limit), "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}}
    process = start(*flags, earlier.folder, "--overwrite_output_dir", "True", **options)
    errors = process.communicate()[1]
    assert process.returncode == 2 and "Traceback" not in errors and "disk" in errors.splitlines()[-1]
    assert (
        Checkpoint.load(earlier.folder).get_file_path(WEIGHTS).read_bytes()
        == converged_checkpoint.get_file_path(WEIGHTS).read_bytes()
    )


@pytest.mark.parametrize("listens", [False, True])  # a network that refuses, and one that never answers
def test_offline_a_cached_model_trains_and_decides(cli, flags, base, tmp_path, monkeypatch, listens):
    cached, commit = tmp_path / "hub/models--owner--tiny", "a" * 40
    shutil.copytree(base(), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        if listens:
            hub.listen()
        address = f"http://127.0.0.1:{hub.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("finetune.checkpoint.base_model.HUB_SECONDS", 0.2)
        training = *flags, tmp_path / "run", "--method", "head", "--model_name_or_path"
        status, _, errors = cli(*training, "owner/other")
        assert status == 2 and "the network" in errors
        assert cli(*training, "owner/tiny")[0] == cli("decide", "--model_path", tmp_path / "run", "yes")[0] == 0
    assert Checkpoint.load(tmp_path / "run").base.revision == commit


@pytest.mark.parametrize("command", ["train", "decide"])
def test_a_local_model_makes_no_connection(flags, converged_checkpoint, tmp_path, command):
    """In a new process, since a library may connect as it is imported."""
    deciding = "decide", "--model_path", converged_checkpoint.folder, "--quantize_bits", 4, "yes"
    words = (*flags, tmp_path / "run") if command == "train" else deciding
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        with subprocess.Popen([sys.executable, "-m", "finetune", *map(str, words)], env=env) as process:
            while process.poll() is None:
                if select.select([hub], [], [], 0.05)[0]:
                    process.kill()
                    pytest.fail("it connected to the Hub")
    assert process.returncode == 0
