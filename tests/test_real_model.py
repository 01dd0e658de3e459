"""The README's commands on real models. No random model has the outlier activations of SmolLM2."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from finetune import Decider
from finetune.checkpoint.format import Checkpoint
from finetune.data.rows import parse_requests
from finetune.inference.engines.base import PRECISION_CONFIGS
from finetune.stats.thresholds import compute_softmax
from tests.support import ROOT, SMOLLM, Reference


def run_page(name, directory):
    """Run a page's commands and Python as they are printed, but for installing. Returns what they print."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    outputs = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / name).read_text(), re.DOTALL):
        script = re.sub(r"(?m)^(pip|make) .*", "", code)
        command = ["python", "-c", code] if language == "python" else ["sh", "-ec", script]
        outputs.append(subprocess.check_output(command, cwd=directory, env=environment, text=True))
    return "".join(outputs)


@pytest.fixture(scope="module")
def readme_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("readme")
    for name in ("data", "run_finetune.py"):
        (directory / name).symlink_to(ROOT / name)
    rows = [json.loads(line) for line in (ROOT / "data/support.jsonl").read_bytes().splitlines()]
    frame = pd.DataFrame({"text": row["input"], "intent": row["output"].split()[0]} for row in rows)
    frame[frame["intent"] != "[OUT_OF_SCOPE]"][:60].to_csv(directory / "tickets.csv", index=False)
    return directory, run_page("README.md", directory)


def test_the_readme_shows_the_confident_labels_and_the_abstention_that_are_printed(readme_run):
    pattern = r"(?m)(?:^|`)(\[\w+\]) (\d\.\d+|\(abstained)"
    shown, printed = (re.findall(pattern, text) for text in ((ROOT / "README.md").read_text(), readme_run[1]))
    assert len(shown) == len(printed) == 6
    for (expected, confidence), (actual, actual_confidence) in zip(shown, printed, strict=True):
        if confidence == "(abstained":
            assert actual_confidence == confidence
        elif float(confidence) > 0.8:
            assert actual == expected


def test_the_inference_page_runs(readme_run):
    assert '"probabilities"' in run_page("docs/inference.md", readme_run[0])


def test_the_demo_learns_the_sample_and_each_precision_is_close_to_transformers(readme_run):
    directory = readme_run[0] / "out/demo"
    checkpoint, decider = Checkpoint.load(directory), Decider.from_pretrained(directory, compile=False)
    assert len(checkpoint.base.revision) == 40 and checkpoint.training["held_out"]["model"] > 0.8
    assert checkpoint.files and sum(path.stat().st_size for path in directory.iterdir()) < 15e6
    prompts = decider.renderer.render(parse_requests((ROOT / "data/new_requests.txt").read_text().splitlines()))
    assert "".join(decider.renderer.decode(prompts[0].prefix_ids)) == "<|im_start|>user\n"
    expected = compute_softmax(Reference(checkpoint).compute_label_logits(prompts))
    for name, tolerance in {"full": 1e-4, "bf16": 0.02, "int8-prefill": 0.05, "nf4-prefill": 0.25}.items():
        logits = decider.engine.compute_head_logits(prompts, PRECISION_CONFIGS[name], ())[:, : len(decider.labels)]
        np.testing.assert_allclose(compute_softmax(logits), expected, atol=tolerance, err_msg=name)


def test_a_download_accepts_a_very_long_timeout(tmp_path):
    code = f"from finetune.checkpoint.base_model import fetch_files; print(fetch_files({SMOLLM!r}, None, ['*.json']))"
    settings = {"HF_HUB_ETAG_TIMEOUT": str(10**9), "HF_HUB_CACHE": str(tmp_path)}
    directory = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings, text=True).strip()
    assert (Path(directory) / "tokenizer.json").resolve(strict=True).is_relative_to(tmp_path)
