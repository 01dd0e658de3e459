import json
import stat

import pytest

from finetune import Gate, ToolCall
from finetune.agents.log import append_row
from finetune.data.columns import Columns
from finetune.data.rows import read_rows
from tests.support import StubDecider

SECRET = "s3cr3tValue" + "0a1B" * 4


@pytest.mark.parametrize(
    "template",
    [
        '{"password": "%s"}',
        '{"auth": {"user": "a", "code": "%s"}}',
        '{"headers": {"X-Api-Key": "%s"}}',
        '{"env": [{"name": "GITHUB_TOKEN", "value": "%s"}]}',
        '{"argv": ["deploy", "--client-secret", "%s"]}',
        '{"command": "curl -H \'Authorization: Bearer %s\' localhost"}',
        '{"command": "curl -u admin:%s localhost"}',
        '{"command": "export STRIPE_KEY=%s"}',
        '{"command": "deploy --token %s"}',
        '{"command": "mysql -u root -p%s"}',
        '{"url": "postgres://admin:%s@localhost/db"}',
        '{"url": "http://localhost/?access_token=%s"}',
        '{"content": "db_password: \\"two %s\\""}',
        '{"content": "My password is %s."}',
        '{"content": "ghp_%s"}',
        '{"content": "-----BEGIN RSA PRIVATE KEY-----\\n%s\\n"}',
    ],
)
def test_log_redacts_a_secret_and_stays_trainable(tmp_path, template):
    path = tmp_path / "log.jsonl"
    call = ToolCall("f", json.loads(template % SECRET))
    messages = [
        {"role": "assistant", "content": call.to_hermes(), "tool_calls": [call.to_openai()]},
        {"role": "user", "content": "Again"},
    ]
    decider = StubDecider("CONFIRM")
    assert Gate(decider, log=path).check(call, messages)
    assert SECRET in decider.requests[0]["input"]
    assert SECRET not in path.read_text()
    (row,) = read_rows(str(path), Columns(), labelled=True)
    assert row.input.count("Call: f {") == 2 and row.input.count("[REDACTED]") >= 3


def test_log_redacts_a_secret_repeated_in_the_request_and_the_reason(tmp_path):
    path = tmp_path / "log.jsonl"
    parameters = {"properties": {"password": {"type": "string", "maxLength": 3}, "pin": {"type": "string"}}}
    gate = Gate(None, [{"name": "f", "parameters": parameters}], log=path)
    gate.check(ToolCall("f", {"password": SECRET, "pin": 4921}), f"Use {SECRET} to sign in")
    row = json.loads(path.read_text())
    assert SECRET not in path.read_text() and "4921" not in path.read_text()
    assert row["messages"] == "Use [REDACTED] to sign in"
    assert row["tools"][0]["parameters"] == parameters


def test_log_keeps_ordinary_text(tmp_path):
    row = {"max_tokens": 5, "key": "name", "author": "a", "text": "Reset the password for task-1234567890abcdefgh"}
    append_row(tmp_path / "log.jsonl", row)
    assert json.loads((tmp_path / "log.jsonl").read_text()) == row


def test_existing_log_becomes_owner_only(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text("{}\n")
    path.chmod(0o666)
    append_row(path, {"a": 1})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.read_text() == '{}\n{"a": 1}\n'
