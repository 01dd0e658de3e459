import json
import socket

import pytest

from finetune import ToolCall, Validator
from tests.support import read_shared_rows, write_jsonl


def validate_arguments(schema, arguments, **rules):
    return Validator([{"name": "f", "parameters": schema}], **rules).validate(ToolCall("f", arguments))


def build_schema(**properties):
    return {"type": "object", "properties": properties}


def test_validator_accepts_public_calls_and_explains_mismatches():
    assert [
        row["id"] for row in read_shared_rows("tool-calls/bfcl.jsonl") if Validator(row["tools"]).validate(row["calls"])
    ] == []
    words = {"missing": "missing", "not declared": "not declared", "not in enum": "not in its enum"}
    for row in read_shared_rows("tool-calls/bfcl_schema_mismatch.jsonl"):
        errors = Validator(row["tools"]).validate(row["calls"])
        for mismatch in row["problems"]:
            location, reason = mismatch.split(": ")
            tool, _, argument = location.rpartition(".")
            expected = words.get(reason, reason.replace("not ", "not of type "))
            assert any(f"({tool}), argument {argument}:" in error and expected in error for error in errors), errors


POINT = build_schema(x={"type": "integer"})
CASES = [
    (build_schema(a=POINT), {"a": {"x": 1}}, None),
    (build_schema(a=POINT), {"a": {"x": 1, "y": 2}}, "argument a.y: it is not declared"),
    (build_schema(a=POINT), {"a": {"x": True}}, "argument a.x: true is not of type integer"),
    (build_schema(a={"type": "object"}), {"a": {"any": 1}}, None),
    (build_schema(), {"a": 1}, "not declared"),
    ({"type": "object"}, {"a": 1}, None),
    (build_schema(colour={}), {"color": 1}, "Did you mean colour?"),
    (build_schema(a={"items": {"$ref": "#/$defs/p"}}) | {"$defs": {"p": POINT}}, {"a": [{"x": 1}, {"y": 1}]}, "a[1].y"),
    ({"allOf": [build_schema(a={}), build_schema(b={})]}, {"a": 1, "b": 1}, None),
    ({"allOf": [build_schema(a={}), build_schema(b={})]}, {"a": 1, "c": 1}, "argument c"),
    (build_schema(a={"anyOf": [POINT, {"type": "null"}]}), {"a": {"y": 1}}, "a.y"),
    (build_schema(a={"anyOf": [POINT, {"type": "object"}]}), {"a": {"y": 1}}, None),
    (build_schema(a={}) | {"additionalProperties": POINT}, {"b": {"x": 1}}, None),
    (build_schema(a={}) | {"additionalProperties": False}, {"b": 1}, "'b' was unexpected"),
    (build_schema(d={"format": "date"}), {"d": "2024-02-29"}, None),
    (build_schema(d={"format": "date"}), {"d": "2023-02-29"}, "ISO 8601"),
    (build_schema(d={"format": "date"}), {"d": 20240229}, "ISO 8601"),
    (build_schema(d={"format": "date-time"}), {"d": "2024-02-29T10:00:00"}, None),
    (build_schema(d={"format": "date-time"}), {"d": "2024-02-29"}, "ISO 8601"),
    (build_schema(d={"format": "uri"}), {"d": "not one"}, "not a valid uri"),
    (build_schema(a={"enum": ["go"]}), {"a": "g\u200bo"}, "not in its enum"),
    (build_schema(a={"maximum": 3}), {"a": float("nan")}, "not plain JSON"),
    (build_schema(a={"maximum": 3}), {"a": 4}, "maximum: 3"),
    ({"type": "dict"}, {}, "schema is faulty"),
    ({"$ref": "#"}, {}, "schema is faulty"),
]


@pytest.mark.parametrize(("schema", "arguments", "expected"), CASES)
def test_validator_applies_schemas_strictly(schema, arguments, expected):
    errors = validate_arguments(schema, arguments)
    assert errors == [] if expected is None else expected in errors[0] and errors[0].startswith("call 1 (f)")


def test_validator_does_not_fetch_a_remote_reference():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reference = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}
        assert "never fetched" in validate_arguments(build_schema(a=reference), {"a": 1})[0]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_validator_enforces_allowed_tools_and_max_depth():
    validator = Validator([{"name": "f"}, {"name": "g"}], allowed_tools=["f"])
    assert "not allowed. Use one of: f." in validator.validate({"name": "g"})[0]
    assert validator.validate({"name": "h"}, [{"name": "h"}]) and validator.validate("no call here")
    assert validator.validate([{"name": "f"}] * 9) == []
    chain = [{"name": "f", "id": "a"}, *({"name": "f", "depends_on": [dependency]} for dependency in ("a", 1, 2))]
    assert validator.validate(chain[:3]) == [] and "call 4 (f): it is at depth 4" in validator.validate(chain)[0]
    assert "depth 4" in validator.validate(chain[3], earlier=chain[:3])[0]
    assert "not an earlier call" in validator.validate({"name": "f", "id": "a", "depends_on": "a"})[0]


def test_validator_rejects_paths_outside_allowed_folders(tmp_path):
    workspace = tmp_path / "data"
    (workspace / "deep/er").mkdir(parents=True)
    (workspace / "out").symlink_to(tmp_path)
    (workspace / "in").symlink_to(workspace / "deep/er")

    def is_valid(arguments, schema=None, **rules):
        return not validate_arguments(
            schema or {}, arguments, allowed_folders=str(workspace), working_folder=workspace, **rules
        )

    assert all(
        is_valid({"path": path})
        for path in ("a.txt", str(workspace), f"{workspace}/new/../a", "in/a", f"file://{workspace}/a")
    )
    for path in (
        f"{workspace}2/a",
        "../a",
        "out/a",
        "out/../a",
        "in/../../a",
        "~/a",
        "$HOME/a",
        "..\\a",
        "a\0",
        "file:///etc",
        " /etc",
    ):
        assert not is_valid({"path": path}), path
    for arguments in (
        {"filePath": ".."},
        {"files": ["a", ".."]},
        {"o": {"out_dir": "/"}},
        {"dst": "../a"},
        {"files": {"../a": "text"}},
        {"x": "a/../../b"},
        {"x": "/etc/passwd"},
    ):
        assert not is_valid(arguments), arguments
    assert is_valid({"destination": "Paris", "content": "/* a */", "url": "https://example.com/a", "text": "out/a"})
    assert not is_valid({"text": "out/a"}, path_arguments=["text"])
    assert not is_valid({"text": "out/a"}, build_schema(text={"format": "path"}))


def test_validate_command_reports_rows_and_exit_status(cli, tmp_path):
    tools = [{"name": "f", "inputSchema": POINT}]
    rows = [{"calls": [{"name": "f", "arguments": {"x": x}}]} for x in (1, "1")]
    (tmp_path / "tools.json").write_text(json.dumps(tools, indent=2))
    path = write_jsonl(tmp_path / "calls.jsonl", rows)
    status, output, _ = cli("validate", path, "--tools", tmp_path / "tools.json", "--json")
    assert status == 1 and [json.loads(line)["valid"] for line in output.splitlines()] == [True, False]
    assert cli("validate", path)[::2] == (
        2,
        f"error: {path}:1: the row has no `tools`. Add them, or pass --tools FILE.\n",
    )
    assert cli("validate", write_jsonl(path, [rows[0] | {"tools": tools}]))[:2] == (0, "1 of 1 rows are valid.\n")
