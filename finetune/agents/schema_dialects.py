"""Converts OpenAPI 3.0 schemas and older JSON Schema drafts to draft 2020-12.

Tool schemas often omit `$schema` or mix drafts, so each keyword is converted by its form, not by the declared draft.
"""

import re
from typing import Any

POINTER_KEY = "x-json-pointer"
"""Added to each subschema: its JSON Pointer in the converted schema."""

DATA_KEYWORDS = {"const", "default", "enum", "example", "examples", "dependentRequired", POINTER_KEY}
_MAPPING_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_RENAMED_KEYWORDS = {"divisibleBy": "multipleOf", "$recursiveRef": "$dynamicRef"}
_APPLICATOR_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "const")
_PATTERN_TOKEN = re.compile(r"\\[pPu]\{[^{}]*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\{\d+(?:,\d*)?\}|\{,\d+\}|[{}]", re.DOTALL)
_PATTERN_REPLACEMENTS = {r"\A": "^", r"\Z": "$", "{": r"\{", "}": r"\}"}


def convert_schema(schema: Any, pointer: str = "") -> Any:
    """Return a draft 2020-12 copy of `schema`, whose JSON Pointer is `pointer`. Malformed keywords are kept."""
    if isinstance(schema, list):
        return [convert_schema(item, f"{pointer}/{index}") for index, item in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    schema = {_RENAMED_KEYWORDS.get(keyword, keyword): value for keyword, value in schema.items()}
    _convert_references(schema)
    _convert_constraints(schema)
    _convert_draft_3(schema)
    _convert_nullable(schema)
    for keyword, value in schema.items():
        keyword_pointer = _extend_pointer(pointer, keyword)
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            schema[keyword] = {
                name: convert_schema(item, _extend_pointer(keyword_pointer, name)) for name, item in value.items()
            }
        elif keyword not in DATA_KEYWORDS:  # an unknown keyword, such as `components`, may hold a `$ref` target
            schema[keyword] = convert_schema(value, keyword_pointer)
    return schema | {POINTER_KEY: pointer}


def _extend_pointer(pointer: str, key: str) -> str:
    return pointer + "/" + key.replace("~", "~0").replace("/", "~1")


def _convert_references(schema: dict[str, Any]) -> None:
    schema.pop("$schema", None)
    schema.pop("$recursiveAnchor", None)
    for keyword in ("id", "$id"):
        if isinstance(identifier := schema.get(keyword), str) and identifier.startswith("#"):
            del schema[keyword]
            if re.fullmatch(r"#[A-Za-z_][\w.-]*", identifier):
                schema["$anchor"] = identifier[1:]
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/items(?=/\d+(/|$))", "/prefixItems", schema["$ref"])


def _convert_constraints(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _convert_pattern(schema["pattern"])
    if isinstance(patterns := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {_convert_pattern(pattern): item for pattern, item in patterns.items()}


def _convert_pattern(pattern: str) -> str:
    r"""Rewrite what JavaScript (`[\w-.]`, a literal brace) or Python (`\Z`, `{,3}`) accepts and the library rejects."""

    def convert_token(match: re.Match[str]) -> str:
        token = match[0]
        if token.startswith("["):
            return re.sub(r"(\\[dswDSW])-|\\.", lambda escape: escape[1] + r"\-" if escape[1] else escape[0], token)
        return "{0" + token[1:] if token.startswith("{,") else _PATTERN_REPLACEMENTS.get(token, token)

    return _PATTERN_TOKEN.sub(convert_token, pattern)


def _convert_draft_3(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("required"), bool):
        del schema["required"]  # the parent schema has already listed it
    if isinstance(properties := schema.get("properties"), dict):
        names = [name for name, item in properties.items() if isinstance(item, dict) and item.get("required") is True]
        if names and isinstance(required := schema.get("required", []), list):
            schema["required"] = required + [name for name in names if name not in required]
    if schema.get("type") == "any":
        del schema["type"]
    if "disallow" in schema and "not" not in schema:
        schema["not"] = {"type": schema.pop("disallow")}
    if isinstance(schema.get("extends"), dict | list) and "allOf" not in schema:
        parents = schema.pop("extends")
        schema["allOf"] = parents if isinstance(parents, list) else [parents]


def _convert_nullable(schema: dict[str, Any]) -> None:
    if schema.get("nullable") is not True:
        return
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    for keyword, null_value in (("type", "null"), ("enum", None)):
        if isinstance(schema.get(keyword), list) and null_value not in schema[keyword]:
            schema[keyword] = [*schema[keyword], null_value]
    if applicators := {keyword: schema.pop(keyword) for keyword in _APPLICATOR_KEYWORDS if keyword in schema}:
        schema["anyOf"] = [applicators, {"type": "null"}]
