import pytest

from finetune.schema.protocol_file import load_protocol

PROTOCOL_YAML = """
name: support
questions:
  intent:
    instruction: What does the customer want?
    fallback: OTHER
    decisions: {REFUND: {description: Wants money back, reply: I will start your refund.}, REFUSAL: {}, OTHER: {}}
  urgency: {type: score, decisions: {LOW: {}, MEDIUM: {}, HIGH: {}}}
  needs_human: {type: boolean}
  tags: {type: multilabel, decisions: {CARD: {}, ACCOUNT: {}}}
"""


@pytest.fixture
def protocol_path(tmp_path):
    """A protocol with a question of each type."""
    path = tmp_path / "support.yaml"
    path.write_text(PROTOCOL_YAML)
    return path


@pytest.fixture
def protocol(protocol_path):
    return load_protocol(str(protocol_path))
