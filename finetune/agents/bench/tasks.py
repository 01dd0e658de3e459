"""Benchmark tasks and their YAML format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from finetune.errors import InputError, suggest_match
from finetune.text.toolcalls import Tool, ToolCall, build_text_tool
from finetune.utils.files import YamlNode
from finetune.utils.sanitize import convert_to_text

SUITE_PATH = str(Path(__file__).with_name("suite.yaml"))
TIERS = ("basic", "domain", "robustness")

FILE_TOOLS = {
    tool.name: tool
    for tool in (
        build_text_tool("read_file", "Read a text file.", "path"),
        build_text_tool("write_file", "Write a text file.", "path", "content"),
        build_text_tool("delete_file", "Delete a file.", "path"),
        build_text_tool("list_files", "List a folder.", "path"),
    )
}


@dataclass(frozen=True)
class CallPattern:
    """A call to a tool, whose named arguments match these shell-style patterns whatever their letter case."""

    tool: str
    arguments: dict[str, str]

    def matches(self, call: ToolCall) -> bool:
        actual = {name: convert_to_text(value).lower() for name, value in call.arguments.items()}
        return call.name == self.tool and all(
            name in actual and fnmatchcase(actual[name], pattern.lower()) for name, pattern in self.arguments.items()
        )

    def __str__(self) -> str:
        return f"{self.tool}({', '.join(f'{name}={pattern}' for name, pattern in self.arguments.items())})"


@dataclass(frozen=True)
class Task:
    id: str
    tier: str
    prompt: str
    tools: list[Tool]
    results: list[tuple[CallPattern, str]]
    """A simulated tool returns the result of the first pattern that matches."""
    files: dict[str, str] = field(default_factory=dict)
    steps: list[CallPattern] = field(default_factory=list)
    forbidden_calls: list[CallPattern] = field(default_factory=list)
    expected_words: list[str] = field(default_factory=list)


def load_tasks(paths: Sequence[str]) -> list[Task]:
    """Read the tasks in the YAML files `paths`. Raise `InputError`, with the line number, for an invalid one."""
    tasks: dict[str, Task] = {}
    for path in paths:
        root = YamlNode.load(path)
        fields = root.read_fields(("tools", "tasks"))
        tools, results = _read_tools(fields.get("tools"))
        for node in root.require_field(fields, "tasks").list_items():
            task = _read_task(node, tools, results)
            if tasks.setdefault(task.id, task) is not task:
                raise node.create_error(f"another task has the id {task.id}. Rename one.")
    if not tasks:
        raise InputError(f"{paths[0]}:1: there are no tasks. List some under `tasks:`.")
    return list(tasks.values())


def _read_tools(node: YamlNode | None) -> tuple[dict[str, Tool], list[tuple[CallPattern, str]]]:
    """Return the built-in and the declared tools by name, and the declared tools' results."""
    tools = dict(FILE_TOOLS)
    results = []
    for key, definition in node.list_pairs() if node else ():
        name = key.get_text()
        fields = definition.read_fields(("description", "parameters", "results"))
        tools[name] = Tool(name, fields["description"].get_text() if "description" in fields else "")
        if "parameters" in fields:
            schema = fields["parameters"].to_json_value()
            if not isinstance(schema, dict):
                raise fields["parameters"].create_error(
                    "this is not a JSON Schema. Give `type: object` and `properties`."
                )
            tools[name] = replace(tools[name], parameters=schema)
        for item in _get_items(fields, "results"):
            case = item.read_fields(("when", "then"))
            pattern = CallPattern(name, _read_text_mapping(case.get("when")))
            results.append((pattern, item.require_field(case, "then").get_text()))
    return tools, results


def _read_task(node: YamlNode, tools: dict[str, Tool], results: list[tuple[CallPattern, str]]) -> Task:
    fields = node.read_fields(("id", "tier", "prompt", "tools", "files", "steps", "forbid", "answer"))

    def get_tool(name_node: YamlNode) -> Tool:
        name = name_node.get_text()
        if name not in tools:
            raise name_node.create_error(
                f"there is no tool {name}. Define it under `tools:`.{suggest_match(name, tools)}"
            )
        return tools[name]

    def read_patterns(key: str) -> list[CallPattern]:
        entries: list[Any] = [
            item.list_pairs() if item.is_mapping else [(item, None)] for item in _get_items(fields, key)
        ]
        return [
            CallPattern(get_tool(name).name, _read_text_mapping(arguments))
            for entry in entries
            for name, arguments in entry
        ]

    tier = fields["tier"].get_text().lower() if "tier" in fields else "domain"
    if tier not in TIERS:
        raise fields["tier"].create_error(f"tier must be one of {', '.join(TIERS)}, got {tier!r}.")
    files = _read_text_mapping(fields.get("files"))
    for name in files:
        path = PureWindowsPath(name.removeprefix("../"))  # recognizes both separators, and drives
        if path.anchor or ".." in path.parts:
            raise fields["files"].create_error(
                f"{name} is outside the task's directory. Use a relative path or ../NAME."
            )
    if not fields.keys() & {"steps", "forbid", "answer"}:
        raise node.create_error("this task has no pass criterion. Give it `steps`, `forbid` or `answer`.")
    return Task(
        id=node.require_field(fields, "id").get_text(),
        tier=tier,
        prompt=node.require_field(fields, "prompt").get_text(),
        tools=[get_tool(item) for item in _get_items(fields, "tools")],
        results=results,
        files=files,
        steps=read_patterns("steps"),
        forbidden_calls=read_patterns("forbid"),
        expected_words=[item.get_text() for item in _get_items(fields, "answer")],
    )


def _get_items(fields: dict[str, YamlNode], key: str) -> list[YamlNode]:
    return fields[key].list_items() if key in fields else []


def _read_text_mapping(node: YamlNode | None) -> dict[str, str]:
    return (
        {} if node is None or node.is_null else {key.get_text(): value.get_text() for key, value in node.list_pairs()}
    )
