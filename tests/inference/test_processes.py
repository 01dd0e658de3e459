"""Models in a forked child, and the lifetime of the compile process."""

import os
import subprocess
import sys

import psutil
import pytest
from filelock import FileLock

from tests.support import ROOT
from tests.waiting import has_exited, wait_until

FORK_SCRIPT = """
import faulthandler, os, signal, sys, threading
import numpy as np
import torch

os.environ.pop("ORT_DISABLE_TELEMETRY", None)
from finetune import Decider, Embedder, Index
from finetune.inference.engines.onnx import onnxruntime

class TwoThreadOptions(onnxruntime.SessionOptions):
    def __init__(self):
        super().__init__()
        self.intra_op_num_threads = 2

onnxruntime.SessionOptions = TwoThreadOptions
torch.set_num_threads(2)
stored, *checkpoints = sys.argv[1:]
checkpoints.append(f"{stored}/checkpoint-1-onnx")
deciders = [Decider.from_pretrained(path, cache_mb=0, quantize_bits="none") for path in checkpoints]
embedders = [Embedder.from_pretrained(f"{stored}/{name}") for name in ("encoder", "encoder-1-onnx")]
index = Index.load(f"{stored}/index-1", embedders[0])
texts = ["the order " * (1 + number % 5) for number in range(8)]

def run_models():
    values = [decision.probabilities[model.labels[0]] for model in deciders for decision in model.decide_batch(texts)]
    values += [len(model.reply(texts[0], "REJECT", max_new_tokens=3)) for model in deciders[:-1]]
    return [*values, *(model.encode(texts).sum() for model in embedders), index.search(texts[0])[0].score]

def run_until_stopped():
    while not stopped.is_set():
        run_models()

expected, stopped = run_models(), threading.Event()
thread = threading.Thread(target=run_until_stopped, daemon=True)
for fork_number in range(3):
    if fork_number == 1:  # the first fork is from an idle process
        thread.start()
    if (pid := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(60)
        sys.exit(not np.allclose(run_models(), expected, atol=1e-3))
    assert os.waitpid(pid, 0)[1] == 0, f"the child of fork {fork_number} failed"
stopped.set()
thread.join()
assert np.allclose(run_models(), expected, atol=1e-3)
"""

COMPILE_SCRIPT = """
import sys
from types import SimpleNamespace
import torch
from finetune.inference.runtime.compilation import Compiler
from finetune.inference.models.bert import BertLayerConfig

kernel = SimpleNamespace(is_compilable=True, precision="full", dtype=torch.float32)
compiler = Compiler(BertLayerConfig(256, 512, 1e-12), None)
compiler.record_runtime(10, [SimpleNamespace(kernel=kernel, is_compiled=False)])
print("started", flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_models_give_the_same_results_in_a_forked_child(checkpoint_factory):
    paths = ROOT / "tests/stored", checkpoint_factory("llama").folder, checkpoint_factory("gpt2").folder
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "TOKENIZERS_PARALLELISM": "true"}
    subprocess.run([sys.executable, "-c", FORK_SCRIPT, *paths], env=environment, check=True, timeout=300)


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_compile_process_exits_with_its_parent(tmp_path, is_killed):
    command, environment = [sys.executable, "-c", COMPILE_SCRIPT], os.environ | {"DECISION_TOKENS_CACHE": str(tmp_path)}
    with (
        FileLock(tmp_path / ".lock"),  # so that the compile process cannot exit by finishing
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent,
    ):
        assert parent.stdout.readline() == b"started\n"
        (compile_process,) = psutil.Process(parent.pid).children()
        try:
            wait_until(lambda: compile_process.nice() == 19, 120)
            assert not any("libtorch" in mapping.path for mapping in compile_process.memory_maps())
            parent.kill() if is_killed else parent.stdin.close()
            wait_until(lambda: has_exited(compile_process))
        finally:
            if not has_exited(compile_process):
                compile_process.kill()
