import json
from pathlib import Path

import pytest

from finetune import ToolCall, Validator
from tests.support import write_jsonl

CASE_DIRECTORY = Path(__file__).with_name("validate_cases")
REFERENCE = {"$ref": "#/properties/a"}


def validate_value(schema, value, **root_keywords):
    parameters = {"type": "object", "properties": {"a": schema}} | root_keywords
    return Validator([{"name": "f", "parameters": parameters}]).validate(ToolCall("f", {"a": value}))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("calls_valid", [True] * 3),
        ("duplicate_key", [True, False, False]),
        ("multiple_of", [True, False]),
        ("nullable", [True, False]),
        ("older_draft", [True, False]),
        ("paths_outside", [False] * 9),
        ("pattern_backtracks", [False]),
        ("unicode_pattern", [True, False]),
    ],
)
def test_validate_gives_each_row_its_verdict(cli, name, expected):
    _, output, _ = cli("validate", CASE_DIRECTORY / f"{name}.jsonl", "--json", "--allowed_folders", ".")
    assert [json.loads(line)["valid"] for line in output.splitlines()] == expected


def test_validate_continues_after_a_bad_row(cli, tmp_path):
    valid_row = {"tools": [{"name": "f"}], "calls": [{"name": "f"}]}
    bad_rows = [[1], {"calls": []}, {"tools": []}, valid_row | {"tools": 3}, valid_row | {"call": {"name": "g"}}]
    path = write_jsonl(tmp_path / "calls.jsonl", [*bad_rows, valid_row, {"tools": [{"name": "f"}], "name": "f"}])
    path.write_text('{"tools": [\n' + path.read_text())
    status, output, _ = cli("validate", path)
    assert status == 1
    assert [line.split(":")[1] for line in output.splitlines()[:-1]] == list("123456")
    assert output.endswith("2 of 8 rows are valid.\n")


@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        ({"pattern": "^[a-z]+$"}, "abc", "abc\n"),
        ({"pattern": r"^\d+$"}, "12", "٣"),
        ({"pattern": r"^(?<digit>\d)\k<digit>$"}, "11", "12"),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a/b"),
        ({"pattern": r"^{\w{,2}}$"}, "{ab}", "{abc}"),
        ({"pattern": r"\A(?P<word>[a-z]+)\Z"}, "abc", "abc1"),
        ({"pattern": r"(?i)^abc$"}, "ABC", "ABD"),
        ({"pattern": r"^(?!.*\.\.).+$"}, "a.b\ud83d", "a..b"),
        ({"patternProperties": {r"^\p{Lu}": {}}, "properties": {"x": {}}}, {"É": 1}, {"é": 1}),
        ({"multipleOf": 0.01}, 0.07, 0.075),
        ({"type": "string", "enum": ["x"], "nullable": True}, None, "y"),
        ({"allOf": [{"type": "string"}], "nullable": True}, None, 1),
        ({"type": "string", "nullable": False}, "x", None),
        ({"properties": {"nullable": {"const": {"nullable": True}}}}, {"nullable": {"nullable": True}}, {"x": 1}),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"maximum": 1, "exclusiveMaximum": False}, 1, 2),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["x"], ["x", "y"]),
        ({"items": [{"type": "string"}, {"$ref": "#/properties/a/items/0"}]}, ["x", "y"], ["x", 1]),
        ({"dependencies": {"x": ["y"]}}, {"x": 1, "y": 1}, {"x": 1}),
        ({"properties": {"x": {"type": "any", "required": True}}}, {"x": 1}, {}),
        ({"definitions": {"x": {"id": "#x", "type": "string"}}, "$ref": "#x"}, "x", 1),
        ({"$id": "urn:x:a", "$defs": {"x": {"type": "string"}}, "anyOf": [{"$ref": "#/$defs/x"}]}, "x", 1),
        ({"properties": {"é %/~#": {"oneOf": [{"type": "integer"}, {"minimum": 1}]}}}, {"é %/~#": 0}, {"é %/~#": 2}),
        ({"propertyNames": {"anyOf": [{"const": "x"}]}}, {"x": 1}, {"y": 1}),
        ({"not": {"anyOf": [{"const": 1}]}}, 2, 1),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, {"type": "string"}, {"minLength": -1}),
        ({"uniqueItems": True}, [{"x": index} for index in range(20_000)], [{"x": 1}, {"x": 1.0}]),
    ],
)
@pytest.mark.parametrize("root_keywords", [{}, {"$schema": "http://json-schema.org/draft-07/schema#", "$id": "urn:x"}])
def test_keyword_accepts_and_rejects(schema, valid_value, invalid_value, root_keywords):
    assert validate_value(schema, valid_value, **root_keywords) == []
    errors = validate_value(schema, invalid_value, **root_keywords)
    assert errors and all("argument a" in error and "x-json" not in error for error in errors), errors


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_recursive_union_is_checked_at_depth(union):
    branches = [
        {"type": "object", "properties": {"child": REFERENCE, "op": {"const": name}}, "required": ["op"]}
        for name in ("and", "or", "not")
    ]
    valid_value = {"op": "not"}
    invalid_value = {"op": "not", "child": 1}
    for _ in range(50):
        valid_value = {"child": valid_value, "op": "not"}
        invalid_value = {"child": invalid_value, "op": "not"}
    assert validate_value({union: branches}, valid_value) == []
    (error,) = validate_value({union: branches}, invalid_value)
    assert f"argument a{'.child' * 51}: 1 breaks" in error


@pytest.mark.parametrize(
    ("schema", "value"),
    [({"pattern": "(?=.*x)a"}, "a" * 400_000), ({"uniqueItems": True}, [10**30 + index for index in range(200_000)])],
    ids=["lookahead", "large integers"],
)
def test_slow_validation_is_stopped_and_the_next_call_works(monkeypatch, schema, value):
    with monkeypatch.context() as patch:
        patch.setattr("finetune.agents.schema_worker.TIMEOUT_SECONDS", 0.2)
        assert "did not finish" in validate_value(schema, value)[0]
    assert validate_value(schema, "ax") == []


def test_worker_and_in_process_validation_agree():
    schema = {"properties": {"n": {"type": "integer"}, "d": {"format": "date"}}, "required": ["m"]}
    value = {"n": "é\t\n", "d": 1, "extra": 1}
    errors = validate_value(schema, value)
    assert len(errors) == 4
    assert validate_value(schema, value, uniqueItems=True) == errors
