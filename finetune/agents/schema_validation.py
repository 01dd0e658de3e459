"""Validates a call's arguments against its tool's JSON Schema, more strictly than the standard requires.

Nothing here has a time limit. Callers go through `schema_worker`, which adds one.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NoReturn

import jsonschema_rs
from jsonschema_rs import ValidationError

from finetune.agents.path_validation import MAX_VIOLATION_COUNT, JsonPath, SchemaResult, Violation
from finetune.agents.schema_dialects import DATA_KEYWORDS, POINTER_KEY, convert_schema
from finetune.errors import format_list, suggest_match

_DATE_EXAMPLES = {"date": "2024-03-31", "date-time": "2024-03-31T09:30:00Z", "time": "09:30:00Z", "duration": "P3D"}
_ROOT_URI = "json-schema:///"


def _is_iso_8601(value: str) -> bool:
    """Accept local times too. The library requires RFC 3339, which has a mandatory UTC offset."""
    try:
        return bool(re.match(r"\d{4}-\d\d-\d\dT\d\d:", value) and datetime.fromisoformat(value))
    except ValueError:
        return False


_OPTIONS: dict[str, Any] = {"offline": True, "validate_formats": True, "formats": {"date-time": _is_iso_8601}}


class _ReferenceCycleError(ValueError):
    """A schema applies itself to the same value again."""


def check_arguments(schema_json: str, arguments_json: str) -> SchemaResult:
    """Validate the arguments against the schema. A faulty schema is reported as a violation, not raised."""
    result = SchemaResult([], {})
    arguments = json.loads(arguments_json)
    try:
        schema = _compile_schema(schema_json)
        if not schema.validator.is_valid(arguments):
            violations = islice(schema.explain_errors(schema.root, arguments, ()), MAX_VIOLATION_COUNT)
            result.violations.extend(dict.fromkeys(violations) or [((), "the arguments do not match the schema.")])
        _StrictChecker(schema, result).check_value([schema.root], arguments, ())
    except (ValueError, jsonschema_rs.ReferencingError, RecursionError) as error:
        cause = getattr(error, "message", str(error))[:200]
        if isinstance(error, ValidationError) and error.kind.name == "$ref":
            cause += "; references are never fetched"
        result.violations.append(((), f"the tool's own schema is faulty ({cause}). Its author must correct it."))
    return result


def _refuse_retrieval(uri: str) -> NoReturn:
    raise ValueError(f"{uri} is outside the schema, and references are never fetched")


class _Schema:
    """A converted schema, with a validator for each subschema that is compiled on first use."""

    def __init__(self, schema_json: str) -> None:
        self.root = convert_schema(json.loads(schema_json))
        self.validator = jsonschema_rs.Draft202012Validator(self.root, **_OPTIONS)
        self._validators: dict[tuple[str, bool], jsonschema_rs.Validator] = {}
        self._subschemas: dict[str, dict[str, Any]] = {}
        self._references: dict[tuple[str, str], Any] = {}
        self._base_uris: dict[str, str] = {}
        self._index_subschemas(self.root)

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(_ROOT_URI, self.root)], retriever=_refuse_retrieval)

    def _index_subschemas(self, node: Any, base_uri: str = _ROOT_URI) -> None:
        if isinstance(node, dict) and isinstance(node.get(POINTER_KEY), str):
            if isinstance(node.get("$id"), str):
                base_uri = self._registry.resolver(base_uri).lookup(node["$id"]).resolver.base_uri
            self._subschemas[node[POINTER_KEY]] = node
            self._base_uris[node[POINTER_KEY]] = base_uri
        if isinstance(node, dict | list):
            for keyword, child in node.items() if isinstance(node, dict) else enumerate(node):
                if keyword not in DATA_KEYWORDS or POINTER_KEY not in node:
                    self._index_subschemas(child, base_uri)

    def resolve_reference(self, subschema: dict[str, Any], keyword: str) -> Any:
        """Return the target of the subschema's `$ref` or `$dynamicRef`."""
        key = (self._base_uris[subschema[POINTER_KEY]], subschema[keyword])
        if key not in self._references:
            target = self._registry.resolver(key[0]).lookup(key[1]).contents
            is_meta_schema = isinstance(target, dict) and POINTER_KEY not in target
            self._references[key] = {"additionalProperties": True} if is_meta_schema else target
        return self._references[key]

    def is_valid(self, subschema: Any, value: Any) -> bool:
        if isinstance(subschema, bool):
            return subschema
        return self._get_validator(subschema, shallow=False).is_valid(value)

    def _get_validator(self, subschema: dict[str, Any], shallow: bool) -> jsonschema_rs.Validator:
        if POINTER_KEY not in subschema:  # part of a meta-schema, which the library has built in
            return jsonschema_rs.Draft202012Validator({})
        key = (subschema[POINTER_KEY], shallow)
        if key not in self._validators:
            keywords = {name: self._make_union_keyword(name) for name in ("anyOf", "oneOf")} if shallow else None
            self._validators[key] = jsonschema_rs.validator_at(
                _ROOT_URI, key[0], registry=self._registry, keywords=keywords, **_OPTIONS
            )
        return self._validators[key]

    def _make_union_keyword(self, keyword: str) -> Any:
        """The library's `anyOf` and `oneOf` collect every branch's errors, which is exponential under recursion."""
        is_valid = self.is_valid

        class UnionKeyword:
            def __init__(self, parent_schema: dict[str, Any], branches: list[Any], _schema_path: Any) -> None:
                self._pointer = parent_schema.get(POINTER_KEY, "")
                self._branches = branches

            def validate(self, instance: Any) -> None:
                match_count = sum(is_valid(branch, instance) for branch in self._branches)
                if match_count == 0 or (keyword == "oneOf" and match_count > 1):
                    raise ValueError(self._pointer)

        return UnionKeyword

    def explain_errors(self, subschema: dict[str, Any], value: Any, location: JsonPath) -> Iterator[Violation]:
        for error in self._get_validator(subschema, shallow=True).iter_errors(value):
            error_location = (*location, *error.instance_path)
            if not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Custom):
                yield _explain_error(error, error_location)
                continue
            branches = self._subschemas[error.kind.message].get(error.kind.keyword, [])
            if branch := self._find_closest_branch(branches, error.instance):
                yield from self.explain_errors(branch, error.instance, error_location)
            else:
                yield error_location, _describe_rule(error.instance, error.kind.keyword, branches)

    def _find_closest_branch(self, branches: list[Any], value: Any) -> dict[str, Any] | None:
        """Of the branches that accept the value's type, the one with the fewest errors. None if a branch passes."""
        candidates = []
        for branch in branches:
            if self.is_valid(branch, value):
                return None
            if isinstance(branch, dict):
                errors = list(self._get_validator(branch, shallow=True).iter_errors(value))
                if not any(error.kind.name == "type" and not error.instance_path for error in errors):
                    has_wrong_tag = any(error.kind.name == "const" for error in errors)
                    candidates.append(((has_wrong_tag, len(errors)), branch))
        return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


_compile_schema = lru_cache(maxsize=1024)(_Schema)


def _explain_error(error: ValidationError, location: JsonPath) -> Violation:
    keyword = error.kind.name
    expected = error.kind.value
    value_text = _format_value(error.instance)
    if keyword == "required":
        return (*location, expected), "it is missing. Add it."
    if keyword == "type":
        return location, f"{value_text} is not of type {' or '.join(expected)}. Give a value of that type."
    if keyword == "enum":
        allowed_values = format_list([_format_value(item) for item in expected], 40)
        return location, f"{value_text} is not in its enum. Use one of {allowed_values}."
    if keyword == "format":
        return location, _describe_format_error(error.instance, expected)
    if keyword in ("additionalProperties", "unevaluatedProperties"):
        return location, f"it has a key that is not declared: {error.message[:200]}. Remove it."
    return location, _describe_rule(error.instance, keyword, expected)


def _describe_rule(value: Any, keyword: str, expected: Any) -> str:
    rule = keyword if expected is None else f"{keyword}: {_format_value(_remove_pointers(expected), 200)}"
    return f"{_format_value(value)} breaks the rule {rule}. Give a value that meets it."


def _remove_pointers(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _remove_pointers(item) for key, item in node.items() if key != POINTER_KEY}
    return [_remove_pointers(item) for item in node] if isinstance(node, list) else node


def _describe_format_error(value: Any, name: str) -> str:
    expected = (
        f"an ISO 8601 string such as {_DATE_EXAMPLES[name]}" if name in _DATE_EXAMPLES else "a string in that format"
    )
    return f"{_format_value(value)} is not a valid {name}. Give {expected}."


def _format_value(value: Any, max_characters: int = 60) -> str:
    text = json.dumps(value, ensure_ascii=False, default=lambda item: getattr(item, "message", str(item)))
    return text if len(text) <= max_characters else text[:max_characters] + "..."


@dataclass(frozen=True)
class _StrictChecker:
    """Rejects two things that JSON Schema accepts: undeclared keys, and dates that are not strings."""

    schema: _Schema
    result: SchemaResult

    def check_value(self, schemas: list[Any], value: Any, location: JsonPath) -> None:
        if not schemas or len(self.result.violations) >= MAX_VIOLATION_COUNT:
            return
        visited: dict[int, bool] = {}
        subschemas = [
            subschema for schema in schemas for subschema in self._find_applicable_schemas(schema, value, visited)
        ]
        formats = {subschema["format"] for subschema in subschemas if isinstance(subschema.get("format"), str)}
        if isinstance(value, str):
            if formats:
                self.result.formats[location] = formats
        elif value is not None and (dates := formats & _DATE_EXAMPLES.keys()):
            self.result.violations.append((location, _describe_format_error(value, min(dates))))
        elif isinstance(value, list):
            for index, item in enumerate(value):
                self.check_value(
                    [_get_item_schema(subschema, index) for subschema in subschemas], item, (*location, index)
                )
        elif isinstance(value, dict):
            declared = list(dict.fromkeys(key for subschema in subschemas for key in subschema.get("properties", ())))
            # At the top, an empty list of properties is how a tool says that it takes no arguments.
            is_closed = declared or (not location and any("properties" in subschema for subschema in subschemas))
            for key, item in value.items():
                children = [schema for subschema in subschemas for schema in _find_property_schemas(subschema, key)]
                if is_closed and not children and len(self.result.violations) < MAX_VIOLATION_COUNT:
                    hint = suggest_match(key[:99], declared)
                    fix = f"Remove it; the keys are: {format_list(declared, 40) or 'none'}.{hint}"
                    self.result.violations.append(((*location, key), f"it is not declared. {fix}"))
                self.check_value(children, item, (*location, key))

    def _find_applicable_schemas(self, schema: Any, value: Any, visited: dict[int, bool]) -> Iterator[dict[str, Any]]:
        """Yield `schema` and the subschemas that apply to the same `value`, each once.

        `visited` maps the `id` of each schema that was entered to whether it is finished.
        """
        if not isinstance(schema, dict) or visited.get(id(schema)):
            return
        if id(schema) in visited:
            raise _ReferenceCycleError("a loop of references")
        visited[id(schema)] = False
        yield schema
        children = list(schema.get("allOf", ()))
        children += [self.schema.resolve_reference(schema, name) for name in ("$ref", "$dynamicRef") if name in schema]
        for branches in (schema.get("anyOf", ()), schema.get("oneOf", ())):
            valid_branches = [branch for branch in branches if self.schema.is_valid(branch, value)]
            if any(
                isinstance(branch, dict) and branch.get("type") == "object" and "properties" not in branch
                for branch in valid_branches
            ):
                yield {"additionalProperties": True}
            children += valid_branches or branches
        if "if" in schema:
            children.append(schema.get("then" if self.schema.is_valid(schema["if"], value) else "else"))
        if isinstance(value, dict):
            for keyword in ("dependentSchemas", "dependencies"):
                children += [extra for key, extra in schema.get(keyword, {}).items() if key in value]
        for subschema in children:
            yield from self._find_applicable_schemas(subschema, value, visited)
        visited[id(schema)] = True


@lru_cache(maxsize=1024)
def _compile_pattern(pattern: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator({"pattern": pattern})


def _find_property_schemas(subschema: dict[str, Any], key: str) -> list[Any]:
    patterns = subschema.get("patternProperties", {})
    matches = [schema for pattern, schema in patterns.items() if _compile_pattern(pattern).is_valid(key)]
    matches += [subschema["properties"][key]] if key in subschema.get("properties", ()) else []
    return matches or [
        subschema[name] for name in ("additionalProperties", "unevaluatedProperties") if name in subschema
    ]


def _get_item_schema(subschema: dict[str, Any], index: int) -> Any:
    prefix_items = subschema.get("prefixItems", ())
    return prefix_items[index] if index < len(prefix_items) else subschema.get("items")
