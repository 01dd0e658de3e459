"""Check tool calls against their tools' schemas and your rules, with no model. Exits 1 if any row is invalid."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from finetune.agents.validator import Validator
from finetune.cli.options import Parser, RuleOptions
from finetune.data.readers import Record, read_records
from finetune.errors import InputError, format_single_line
from finetune.text.traces import CALL_KEYS
from finetune.utils.options import declare_option

_MISSING_TOOLS_MESSAGE = "the row has no `tools`. Add them, or pass --tools FILE."


@dataclass
class Options(RuleOptions):
    file: str = ""
    json: bool = declare_option(False, "print a line of JSON for each row")


def run_command(argv: Sequence[str]) -> int:
    parser = Parser("validate", __doc__, Options)
    parser.add_argument("file", metavar="FILE", help='rows of {"tools", "calls"}; - is standard input')
    options = parser.parse_options(argv, Options)
    rules = options.build_rules()
    shared_tools = rules.pop("tools")
    validator = Validator(**rules)
    row_count = 0
    invalid_count = 0
    missing_tools_count = 0
    first_location = ""
    for record in read_records(options.file, ("tools", *CALL_KEYS)):
        try:
            errors = _validate_record(record, validator, shared_tools)
        except InputError as error:
            errors = [str(error)]
        first_location = first_location or record.location
        missing_tools_count += errors == [_MISSING_TOOLS_MESSAGE]
        row_count += 1
        invalid_count += bool(errors)
        if options.json:
            print(json.dumps({"valid": not errors, "errors": errors}), flush=options.file == "-")
        else:
            for message in errors:
                print(f"{record.location}:", format_single_line(message))
    if not row_count:
        raise InputError(f"{options.file}:1: there are no rows. Check that this is the right file.")
    if missing_tools_count == row_count:  # a missing flag, not a bad row
        raise InputError(f"{first_location}: {_MISSING_TOOLS_MESSAGE}")
    if not options.json:
        print(f"{row_count - invalid_count} of {row_count} rows are valid.")
    return 1 if invalid_count else 0


def _validate_record(record: Record, validator: Validator, shared_tools: Any) -> list[str]:
    if record.error:
        raise InputError(record.error)
    fields = record.fields
    tools = fields.get("tools") if shared_tools is None else shared_tools
    if tools is None:
        raise InputError(_MISSING_TOOLS_MESSAGE)
    call_values = [fields[key] for key in (*CALL_KEYS, "tool_calls") if key in fields]
    if not call_values and fields.keys().isdisjoint(("name", "function", "role")):
        raise InputError("the row has no `calls`. Add them.")
    call_values = [calls for calls in call_values if calls] or call_values[:1]
    if len(call_values) > 1:
        raise InputError("the row has calls under two keys. Keep `calls` alone.")
    calls = call_values[0] if call_values else {key: value for key, value in fields.items() if key != "tools"}
    return validator.validate(calls, tools)
