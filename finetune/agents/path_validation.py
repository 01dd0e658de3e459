"""Finds the paths among a call's arguments, and checks that they are inside the allowed directories."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from finetune.agents.shell import find_operands
from finetune.errors import format_excerpt, format_list

JsonPath = tuple[str | int, ...]
Violation = tuple[JsonPath, str]

MAX_VIOLATION_COUNT = 100
"""Per call. A model cannot act on more, and each message costs time."""

_PATH_WORDS = re.compile(r"(path|file|dir|directory|directorie|folder|cwd|file_?name|dir_?name|path_?name)s?$")
_POSSIBLE_PATH_WORDS = re.compile(r"(^|_)(source|src|destination|dest|dst|target|output|out|root|location)s?$")
_TEXT_WORDS = re.compile(
    r"(^|_)(content|text|string|str|body|message|comment|description|title|subject|prompt|query|regexp?|replacement"
    r"|code|snippet|separator|delimiter|endpoint|route|selector|pointer|xpath)s?$"
)
_AMBIGUOUS_WORDS = re.compile(r"(^|_)(url|uri|href|pattern|old|new|search|replace|find|(url|api|http|route)_path)s?$")
_COMMAND_WORDS = re.compile(r"(^|_)(command|cmd|command_?line)s?$")
_QUALIFIER = re.compile(r"_(to|for|of|from|in|with)_.*|_names?$|(?<!file)_str(ing)?$")
_SEARCH_TOOL = re.compile(r"grep|replace", re.IGNORECASE)
# A home directory, a variable, a drive, a network share or a parent directory.
_PATH_SYNTAX = re.compile(
    r"^(~([a-z_][\w.-]*)?|\$[A-Z_]\w*|\$\{\w+\})([/\\]|\Z)|^[A-Za-z]:[/\\]|^\\\\\w|(^|[/\\])\.\.([/\\]|\Z)"
)
# With white space, a leading slash may start a comment or a chat command, so a directory or a suffix must follow.
_ABSOLUTE_PATH = re.compile(r"/\S*\Z|/+[^\s*/].*(/|\.\w+\Z)")
_STANDARD_DEVICE = re.compile(r"/dev/(null|zero|u?random|tty|std(in|out|err)|fd/\d+)")
_MAX_PATH_CHARACTERS = 4096


@dataclass(frozen=True)
class SchemaResult:
    violations: list[Violation]
    formats: dict[JsonPath, set[str]]
    """The formats that the schema gives each string."""


def format_json_path(location: JsonPath) -> str:
    return "".join(
        f"[{segment}]" if isinstance(segment, int) else f".{segment[:100]}" for segment in location
    ).removeprefix(".")


def find_strings(value: Any, location: JsonPath = ()) -> Iterator[tuple[JsonPath, str]]:
    """Yield each string in `value`, and each key that resembles a path, with its location."""
    if isinstance(value, str):
        yield location, value
    elif isinstance(value, dict | list):
        for segment, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(segment, str) and re.search(r"[/\\.~]", segment):  # as in {"files": {"../a": "text"}}
                yield location, segment
            yield from find_strings(item, (*location, segment))


def find_path_violations(
    tool_name: str,
    arguments: dict[str, Any],
    formats: Mapping[JsonPath, set[str]],
    allowed_directories: list[Path],
    path_arguments: Collection[str],
    working_directory: Path,
) -> Iterator[Violation]:
    """Yield a violation for each path in `arguments` that resolves outside `allowed_directories`."""
    for location, text in find_strings(arguments):
        keys = [segment for segment in location if isinstance(segment, str)] or [""]
        name = _normalize_name(keys)
        if keys[-1] in path_arguments or any("path" in format_name for format_name in formats.get(location, ())):
            paths = [(text, working_directory)]
        elif _COMMAND_WORDS.search(name):
            paths = list(
                _find_command_paths(
                    text, working_directory, is_operand=isinstance(location[-1], int) and location[-1] > 0
                )
            )
        elif name == "pattern" and _SEARCH_TOOL.search(tool_name):
            paths = []
        else:
            paths = [(text, working_directory)] if _looks_like_path(name, text, working_directory) else []
        for path, directory in paths:
            if not _is_inside_directories(path, allowed_directories, directory):
                fix = f"Use a path under: {format_list(list(map(str, allowed_directories))) or 'none'}."
                yield location, f"{format_excerpt(path, 200)} leads outside the allowed folders. {fix}"


def _normalize_name(keys: list[str]) -> str:
    """Return the argument's name in snake case. A path word ends it where it is the head: `pathToDelete` is `path`."""
    key = "_".join(keys[-2:]) if keys[-1] == "name" else keys[-1]
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]", "_", key[-200:]).lower().rstrip("_0123456789")
    head = _QUALIFIER.sub("", name)
    return head if _PATH_WORDS.search(head) and not _TEXT_WORDS.search(head) else name


def _looks_like_path(name: str, text: str, working_directory: Path) -> bool:
    text = text.strip()
    if _TEXT_WORDS.search(name):
        return False
    if text.lower().startswith("file:/"):
        return True
    is_url = re.match(r"\w+://", text)
    if _AMBIGUOUS_WORDS.search(name):
        return not is_url and _is_local_path(text, working_directory)
    if _PATH_WORDS.search(name) and not name.endswith(("profile", "profiles")):
        return True
    if is_url:
        return False
    text = text[:_MAX_PATH_CHARACTERS]
    # A `destination` with no separator or suffix may be a city.
    if _POSSIBLE_PATH_WORDS.search(name) and "\n" not in text and re.search(r"[/\\~]|\.\w|^\.+$", text):
        return True
    return _is_local_path(text, working_directory) or ("\n" not in text and bool(_ABSOLUTE_PATH.match(text)))


def _is_local_path(text: str, working_directory: Path) -> bool:
    """Whether `text` has syntax that only paths have, or starts with an existing entry: `/etc/a`, not `/api/users`."""
    if "\n" in text:
        return False
    if _PATH_SYNTAX.search(text[:_MAX_PATH_CHARACTERS]):
        return True
    first_segment = text.lstrip("/").partition("/")[0]
    if text.startswith("/"):
        return first_segment == "*" or os.path.lexists("/" + first_segment)
    entry = os.path.join(working_directory, first_segment)
    return bool(text) and (os.path.lexists(entry) if "/" in text or "." in text else os.path.islink(entry))


def _find_command_paths(command: str, working_directory: Path, is_operand: bool) -> Iterator[tuple[str, Path]]:
    """Yield each literal path in a command, with the directory that it is relative to.

    `is_operand` is for an item after the first in a list, which may be one argument or a command of its own.
    """
    operands = [("", command)] if is_operand else []
    for program, operand in (*operands, *find_operands(command)):
        is_variable = re.fullmatch(r"\$\{?(?!HOME\b)\w+\}?", operand)  # as in `echo $PATH`
        if not is_variable and not _STANDARD_DEVICE.fullmatch(operand) and _is_local_path(operand, working_directory):
            yield operand, working_directory
        if program == "cd" and os.path.isdir(directory := os.path.join(working_directory, operand)):
            working_directory = Path(directory).resolve()


def _is_inside_directories(text: str, allowed_directories: list[Path], working_directory: Path) -> bool:
    """Check every way in which a tool may read `text`: verbatim, shell-expanded, as a file URL or normalized."""
    if "\0" in text or len(text) > _MAX_PATH_CHARACTERS:
        return False
    if os.name != "nt" and re.match(r"\s*[A-Za-z]:[/\\]", text):  # on POSIX, a drive would resolve as a relative name
        return False
    if text.lower().startswith("file:/"):
        text = unquote(re.sub(r"(?i)^file:(//[^/]*)?", "", text))
    variants = {text, text.strip(), text.replace("\\", "/"), os.path.expandvars(text), os.path.normpath(text)}
    try:
        variants |= {os.path.expanduser(variant) for variant in variants}
        paths = [(working_directory / variant).resolve() for variant in variants]
        return all(any(map(path.is_relative_to, allowed_directories)) for path in paths)
    except OSError, ValueError, RuntimeError:  # a symlink loop, or an invalid file name
        return False
