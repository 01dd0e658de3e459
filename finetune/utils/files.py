"""Reading text and YAML files, and locating the YAML files that ship with the package."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from finetune.errors import InputError, suggest_match

MAX_LINE_CHARACTERS = 256_000_000  # a JSON array may be one line
MAX_YAML_CHARACTERS = 4_000_000
MAX_YAML_VALUES = 500_000
_GZIP_MAGIC = b"\x1f\x8b"
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def read_lines(path: str) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, which may be gzip-compressed. The path `-` is standard input.

    Raises:
        InputError: If the file is unreadable or not UTF-8, or a line reaches `MAX_LINE_CHARACTERS`.
    """
    source = sys.stdin.fileno() if path == "-" else path
    try:
        with open(source, "rb", closefd=path != "-") as binary_file:
            stream = gzip.GzipFile(fileobj=binary_file) if binary_file.peek(2).startswith(_GZIP_MAGIC) else binary_file
            with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text_file:
                yield from _validate_lines(path, text_file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is corrupt ({error}). Compress or download it again.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def _validate_lines(path: str, text_file: io.TextIOBase) -> Iterator[str]:
    lines = iter(partial(text_file.readline, MAX_LINE_CHARACTERS), "")
    for line_number, line in enumerate(lines, 1):
        if (not line.isascii() and _NOT_UTF8.search(line)) or (line_number == 1 and "\0" in line):
            raise InputError(f"{path}:{line_number}: this is not UTF-8 text. Save the file as UTF-8 (CSV UTF-8).")
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"{path}:{line_number}: the line exceeds {len(line):,} characters. Use JSONL.")
        yield line


def resolve_packaged_file(directory_name: str, name: str) -> str:
    """Return `name` if it is a file, else the path of the packaged YAML file of that name.

    Args:
        directory_name: `protocols` or `configs`.
        name: A path, or a packaged file's name with or without `.yaml`.

    Raises:
        InputError: If `name` is neither.
    """
    if Path(name).is_file():
        return name
    package_directory = Path(__file__).parents[1]
    directory = package_directory / directory_name
    if not directory.is_dir():  # a source checkout keeps it beside the package
        directory = package_directory.parent / directory_name
    paths = {path.stem: path for path in sorted(directory.glob("*.yaml"))}
    stem = name.removeprefix(f"{directory_name}/").removesuffix(".yaml").lower()
    if stem not in paths:
        hint = suggest_match(stem, paths)
        raise InputError(
            f"{name}: no such file, and not one of the shipped {directory_name} ({', '.join(paths)}).{hint}"
        )
    return str(paths[stem])


@dataclass(frozen=True)
class YamlNode:
    """A YAML node with its file and line. Scalars stay strings, so the labels YES and NO do not become booleans."""

    path: str
    node: yaml.Node

    @classmethod
    def load(cls, path: str) -> YamlNode:
        text = "".join(read_lines(path))
        if len(text) > MAX_YAML_CHARACTERS:
            raise InputError(f"{path}:1: this is over {MAX_YAML_CHARACTERS:,} characters. Name the YAML file.")
        try:
            node = yaml.compose(text, Loader=yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            cause = getattr(error, "problem", "unreadable text")
            raise InputError(f"{path}:{mark.line + 1 if mark else 1}: bad YAML ({cause}). Fix the line.") from None
        if node is None:
            raise InputError(f"{path}:1: the file is empty. Write `key: value` lines.")
        if _exceeds_value_limit(node):
            raise InputError(f"{path}:1: with its *aliases, this has over {MAX_YAML_VALUES:,} values. Use fewer.")
        return cls(path, node)

    def create_error(self, message: str) -> InputError:
        return InputError(f"{self.path}:{self.node.start_mark.line + 1}: {message}")

    @property
    def is_null(self) -> bool:
        return self.node.tag.endswith(":null")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def get_text(self) -> str:
        # Unquoted, [EMERGENCY] is a list of one item.
        node = self.node.value[0] if self.is_list and len(self.node.value) == 1 else self.node
        if not isinstance(node, yaml.ScalarNode):
            raise self.create_error("expected a single value here. Put text in quotes.")
        return str(node.value)

    def to_json_value(self) -> Any:
        """Return the value as JSON-compatible Python objects."""
        try:
            return json.loads(json.dumps(yaml.safe_load(yaml.serialize(self.node)), default=str))
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise self.create_error(f"this cannot be read as JSON ({error}). Use plain values.") from None

    def require_field(self, fields: dict[str, YamlNode], name: str) -> YamlNode:
        if name not in fields:
            raise self.create_error(f"`{name}:` is missing here. Add it.")
        return fields[name]

    def list_items(self) -> list[YamlNode]:
        return [YamlNode(self.path, node) for node in self.node.value] if self.is_list else [self]

    def list_pairs(self) -> list[tuple[YamlNode, YamlNode]]:
        if not self.is_mapping:
            raise self.create_error("expected `key: value` lines here.")
        return [(YamlNode(self.path, key), YamlNode(self.path, value)) for key, value in self.node.value]

    def read_fields(self, allowed_keys: tuple[str, ...] = ()) -> dict[str, YamlNode]:
        """Return a mapping's non-null values. A duplicate key, or one outside non-empty `allowed_keys`, is an error."""
        nodes: dict[str, YamlNode] = {}
        for key, value in self.list_pairs():
            name = key.get_text().strip().lower().replace("-", "_")
            if allowed_keys and name not in allowed_keys:
                hint = suggest_match(name, allowed_keys)
                raise key.create_error(f"unknown key {name!r}. Use {', '.join(allowed_keys)}.{hint}")
            if name in nodes:
                raise key.create_error(f"{name} is given twice. Keep one.")
            nodes[name] = value
        return {name: value for name, value in nodes.items() if not value.is_null}


def _exceeds_value_limit(root: yaml.Node) -> bool:
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.CollectionNode):
            nodes += chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        if len(nodes) > MAX_YAML_VALUES:
            return True
    return False
