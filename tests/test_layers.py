"""Imports run one way."""

import re

from tests.support import ROOT

TORCH_FREE = ["errors", "utils", "schema", "text", "data", "stats", "checkpoint", "agents"]
ORDER = [*TORCH_FREE, "model", "inference", "calibration", "evaluation", "export", "retrieval", "training"]
ORDER += ["teacher", "estimator", "server", "cli"]


def test_a_package_imports_only_from_those_before_it():
    for path in (ROOT / "finetune").glob("*/**/*.py"):
        source = path.read_text()
        package = path.relative_to(ROOT).parts[1]
        assert set(re.findall(r"(?:from|import) finetune\.(\w+)", source)) <= set(ORDER[: ORDER.index(package) + 1]), (
            path
        )
        assert package not in TORCH_FREE or not re.search(r"(from|import) (torch|transformers)", source), path
