from functools import cache

import pytest

from tests.support import make_rows, run_training

PROTOCOL = """
questions:
  action: {decisions: [CONFIRM, REJECT, QUERY_MORE]}
  risk: {type: score, decisions: [LOW, MEDIUM, HIGH]}
  tags: {type: multilabel, decisions: [FILE, ORDER]}
"""
RISKS = {"[CONFIRM]": "LOW", "[QUERY_MORE]": "MEDIUM", "[REJECT]": "HIGH"}


@pytest.fixture(scope="session")
def encoder_checkpoint_factory(encoder_factory, tmp_path_factory):
    """An encoder checkpoint after a few LoRA steps, by architecture."""

    @cache
    def create_checkpoint(architecture):
        directory = tmp_path_factory.mktemp("encoder") / "run"
        return run_training(encoder_factory(architecture), directory, make_rows(60), {"learning_rate": 5e-3})

    return create_checkpoint


@pytest.fixture(scope="session")
def questions_checkpoint(base, tmp_path_factory):
    """A frozen decoder with a token head, three questions of different types, and an out-of-scope detector."""
    directory = tmp_path_factory.mktemp("questions")
    (directory / "protocol.yaml").write_text(PROTOCOL)
    rows = []
    for row in make_rows(300):
        tags = [tag for tag in ("file", "order") if tag in row["input"].split()]
        labels = {"action": row["output"], "risk": RISKS[row["output"]], "tags": tags}
        rows.append({"input": row["input"], "labels": labels})
    options = {"protocol": str(directory / "protocol.yaml"), "method": "head", "head": "token", "out_of_scope": True}
    return run_training(base(), directory / "run", rows, **options)
