"""Rule-based checks of tool calls. Arguments are checked verbatim, with no normalization."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from finetune.agents.path_validation import MAX_VIOLATION_COUNT, Violation, find_path_violations, format_json_path
from finetune.errors import InputError, format_list, suggest_match
from finetune.text.toolcalls import Tool, ToolCall, read_calls, read_tools
from finetune.utils.json_parsing import parse_json

PathArgument = str | os.PathLike[str]


class Validator:
    """Checks tool names, argument schemas, chain depth and paths."""

    def __init__(
        self,
        tools: Any = None,
        *,
        allowed_tools: Iterable[str] | None = None,
        allowed_folders: Iterable[PathArgument] | PathArgument | None = None,
        path_arguments: Iterable[str] = (),
        working_folder: PathArgument | None = None,
        max_depth: int = 3,
    ) -> None:
        """Create a validator.

        Args:
            tools: Tool definitions in any form that `read_tools` accepts.
            allowed_tools: The names that may be called. None allows all.
            allowed_folders: The directories that path arguments must stay under. None disables the path check.
            path_arguments: Names of arguments that are always checked as paths.
            working_folder: The base of relative paths. By default, the current directory.
            max_depth: Maximum length of a chain of calls linked by `depends_on`.

        Raises:
            InputError: If `tools` is malformed, or `max_depth` is below 1.
        """
        if max_depth < 1:
            raise InputError(f"max_depth must be at least 1, got {max_depth}.")
        self.tools = None if tools is None else read_tools(tools)
        self._allowed_tools = None if allowed_tools is None else set(_ensure_list(allowed_tools))
        self._allowed_directories: list[Path] | None = None
        if allowed_folders is not None:
            self._allowed_directories = [Path(path).expanduser().resolve() for path in _ensure_list(allowed_folders)]
        self._path_arguments = set(_ensure_list(path_arguments))
        self._working_directory = working_folder
        self._max_depth = max_depth

    def resolve_tools(self, tools: Any = None) -> Mapping[str, Tool] | None:
        """Return the tools by name. The constructor's take precedence, so that a framework cannot extend them."""
        if self.tools is None and tools is not None:
            return read_tools(tools)
        return self.tools

    def validate(self, calls: Any, tools: Any = None, *, earlier: Any = ()) -> list[str]:
        """Check one or more calls.

        Args:
            calls: Calls in any form that `read_calls` accepts.
            tools: The tool definitions, for a validator created without any.
            earlier: The calls of previous turns, which count only towards `max_depth`.

        Returns:
            Error messages that name the call, the argument and the fix. Empty if every call is valid.

        Raises:
            InputError: If `tools` is malformed.
        """
        tools_by_name = self.resolve_tools(tools)
        try:
            previous_calls = read_calls(earlier, strict=False)
            new_calls = read_calls(calls)
        except InputError as error:
            return [str(error)]
        if not new_calls and calls not in ([], ()):
            return ['there is no tool call here. Write {"name": "...", "arguments": {...}}.']
        errors: list[str] = []
        depths: dict[str | int, int] = {}
        for index, call in enumerate([*previous_calls, *new_calls]):
            depth = 1 + max((depths.get(dependency, 0) for dependency in call.depends_on), default=0)
            if index >= len(previous_calls):
                prefix = f"call {index - len(previous_calls) + 1} ({call.name[:100]})"
                violations = [*self._check_chain(call, depth, depths), *self._check_call(call, tools_by_name)]
                for location, message in violations:
                    argument = f", argument {format_json_path(location)}" if location else ""
                    errors.append(f"{prefix}{argument}: {message}")
            depths[index] = depth
            if call.id is not None:
                depths[call.id] = max(depth, depths.get(call.id, 0))
        return errors

    def _check_chain(self, call: ToolCall, depth: int, depths: Mapping[str | int, int]) -> Iterator[Violation]:
        for dependency in call.depends_on:
            if dependency not in depths:
                fix = "Give an id, or a position from 0."
                yield (), f"depends_on names {dependency!r}, which is not an earlier call. {fix}"
        if depth > self._max_depth:
            yield (), f"it is at depth {depth} of a chain, and the limit is {self._max_depth}. Use fewer steps."

    def _check_call(self, call: ToolCall, tools_by_name: Mapping[str, Tool] | None) -> Iterator[Violation]:
        allowlists = [set(names) for names in (tools_by_name, self._allowed_tools) if names is not None]
        if not all(call.name in allowlist for allowlist in allowlists):
            names = sorted(set.intersection(*allowlists))
            hint = suggest_match(call.name[:100], names)
            yield (), f"this tool is not allowed. Use one of: {format_list(names, 40) or 'none'}.{hint}"
            return
        try:
            arguments = parse_json(json.dumps(call.arguments))  # tuples become lists, and keys become strings
        except (TypeError, ValueError, RecursionError) as error:
            yield (), f"the arguments are not plain JSON: {error}"
            return
        formats = {}
        if tools_by_name is not None:
            from finetune.agents.schema_worker import check_with_timeout  # a hook without --tools starts sooner

            try:
                result = check_with_timeout(tools_by_name[call.name].parameters, arguments)
            except TypeError as error:
                yield (), f"the tool's own schema is not plain JSON ({error}). Its author must correct it."
                return
            formats = result.formats
            yield from result.violations
        if self._allowed_directories is not None:
            working_directory = Path(self._working_directory or Path.cwd()).expanduser()
            violations = find_path_violations(
                call.name, arguments, formats, self._allowed_directories, self._path_arguments, working_directory
            )
            yield from islice(violations, MAX_VIOLATION_COUNT)


def _ensure_list(value: Any) -> list[Any]:
    """Wrap a single string or path. Iterating over "/srv" would allow its first character, the root directory."""
    return [value] if isinstance(value, str | os.PathLike) else list(value)
