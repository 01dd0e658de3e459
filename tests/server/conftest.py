import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import make_rows, run_server, run_training

FIVE_QUESTIONS = """
name: support
questions:
  action:
    instruction: What should happen next?
    decisions: {APPROVE: {}, ASK: {}, DENY: {}}
  risk:
    type: score
    instruction: How risky is this?
    decisions: {"0": {description: Harmless.}, "1": {description: Unclear.}, "2": {description: Dangerous.}}
  clarity:
    type: score
    instruction: How clear is the request?
    decisions: {"0": {description: Vague.}, "1": {description: Partly clear.}, "2": {description: Exact.}}
  needs_human:
    type: boolean
    instruction: A person must review this.
  tags:
    type: multilabel
    instruction: Which tags apply?
    decisions: {ROUTINE: {}, FOLLOW_UP: {}, ABUSE: {}}
"""
TARGETS = {
    "[CONFIRM]": {"action": "APPROVE", "risk": "0", "clarity": "2", "needs_human": False, "tags": ["ROUTINE"]},
    "[QUERY_MORE]": {"action": "ASK", "risk": "1", "clarity": "0", "needs_human": False, "tags": ["FOLLOW_UP"]},
    "[REJECT]": {"action": "DENY", "risk": "2", "clarity": "1", "needs_human": True, "tags": ["FOLLOW_UP", "ABUSE"]},
}


def read_metrics(server):
    """Return sample values by (name, *label values), with the labels in alphabetical order."""
    families = text_string_to_metric_families(httpx.get(server.metrics_url, trust_env=False).text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@pytest.fixture(scope="session")
def five_question_server(base, tmp_path_factory):
    """Serves a checkpoint that was trained on objects `{"note": TEXT, "context": "web"}`."""
    directory = tmp_path_factory.mktemp("five_questions")
    protocol_path = directory / "protocol.yaml"
    protocol_path.write_text(FIVE_QUESTIONS)
    rows = [
        {"input": {"note": row["input"], "context": "web"}, "labels": TARGETS[row["output"]]} for row in make_rows(450)
    ]
    trainer = {"max_steps": 120, "per_device_train_batch_size": 16, "learning_rate": 5e-3}
    options = {"protocol": str(protocol_path), "out_of_scope": False}
    checkpoint = run_training(base(), directory / "support", rows, trainer, **options)
    flags = "--model_path", checkpoint.folder, "--monitoring_port", 0
    with run_server(*flags, env={"OMP_NUM_THREADS": "1"}) as process:
        yield process
