"""The formats of labelling tools and trainers, each converted to records with standard field names."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from finetune.data.field_names import CONVERSATION, HEADER_NAMES, TEXT
from finetune.data.readers import Record, build_record, get_suffix
from finetune.errors import InputError, format_excerpt
from finetune.utils.files import YamlNode, read_lines
from finetune.utils.sanitize import convert_to_text

logger = logging.getLogger(__name__)

Fields = dict[str, Any]

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
_RASA_START = re.compile(r"""nlu:\s*$|version:\s*["']?\d\.\d["']?\s*$""")
_RASA_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\{[^\[\]]+\}\])")
_SPLIT_NAMES = {"train", "test", "dev", "validation"}


def read_file_format(path: str) -> Iterator[Record] | None:
    """Return the records of a class directory, a Rasa file or a fastText file, or None for any other path."""
    if os.path.isdir(path):
        return _read_class_directory(Path(path))
    if path == "-" or not os.path.isfile(path):  # a pipe cannot be read twice
        return None
    try:
        head = [line for line in islice(read_lines(path), 20) if line.strip()]
    except InputError:  # a binary container, or an error that `read_records` reports
        return None
    first_line = next((line for line in head if not line.startswith("#")), "")
    if get_suffix(path) in (".yml", ".yaml") or _RASA_START.match(first_line):
        return _read_rasa(path)
    if first_line.lstrip().startswith("__label__") or re.search(r"\s__label__\w+\s*$", first_line):
        return _read_fasttext(path)
    return None


def convert_records(records: Iterable[Record], label_fields: Collection[str]) -> Iterator[Record]:
    """Apply `_CONVERTERS` to each record, and log how many records a labeller excluded.

    Args:
        records: The records of one source.
        label_fields: The fields that `--label_column` names, which are read as they are.
    """
    converters = {name: converter for name, converter in _CONVERTERS.items() if name not in label_fields}
    excluded_locations = []
    for index, record in enumerate(records):
        try:
            if index == 0 and not label_fields and _is_intent_mapping(record.fields):
                record = Record(record.location, {"intents": record.fields})
            converted = _convert_fields(record.fields, converters)
        except InputError as error:
            yield Record(record.location, error=str(error))
            continue
        if converted is None:
            yield record
        elif converted:
            yield from (build_record(record.location, fields) for fields in converted)
        else:
            excluded_locations.append(record.location)
    if excluded_locations:
        logger.warning(
            f"{excluded_locations[0]}: skipped {len(excluded_locations)} rows whose `answer` is reject or ignore. "
            "To learn accept against reject, pass --label_column answer."
        )


def _convert_fields(fields: Fields, converters: dict[str, Converter]) -> list[Fields] | None:
    for name in fields:
        if name in converters:
            converted = converters[name](fields, name)
            if converted is not None:
                return converted
    return None


def _read_class_directory(directory: Path) -> Iterator[Record]:
    """Read a `CLASS.txt` file as one text per line, and a `CLASS/` subdirectory as one text per file."""
    for entry in _list_entries(directory):
        is_class = entry.is_dir() or get_suffix(entry.name) in (".txt", "")
        label = entry.name if entry.is_dir() else Path(entry.name.removesuffix(".gz")).stem
        if not is_class or label.lower() in _SPLIT_NAMES:
            raise InputError(
                f"{directory}: a directory must hold a .txt file or a subdirectory for each class, got {entry.name}. "
                "Pass the data files themselves to --dataset_path."
            )
        if entry.is_dir():
            for path in _list_entries(entry):
                yield Record(f"{path}:1", {"input": "".join(read_lines(str(path))), "label": label})
            continue
        for line_number, line in enumerate(read_lines(str(entry)), 1):
            if line.strip():
                yield Record(f"{entry}:{line_number}", {"input": line, "label": label})


def _list_entries(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if not path.name.startswith((".", "README", "__MACOSX")))


def _read_fasttext(path: str) -> Iterator[Record]:
    for line_number, line in enumerate(read_lines(path), 1):
        if line.strip():
            labels = _FASTTEXT_LABEL.findall(line)
            yield Record(f"{path}:{line_number}", {"input": _FASTTEXT_LABEL.sub("", line), "label": labels or None})


def _read_rasa(path: str) -> Iterator[Record]:
    """Read the intents under `nlu`. Synonyms, regular expressions and lookup tables hold no examples of intents."""
    root = YamlNode.load(path)
    for item in root.require_field(root.read_fields(), "nlu").list_items():
        fields = item.read_fields()
        if "intent" not in fields:
            continue
        for line_number, text in _list_rasa_examples(item.require_field(fields, "examples")):
            example = {"input": _RASA_ENTITY.sub(r"\1", text), "label": fields["intent"].get_text()}
            yield Record(f"{path}:{line_number}", example)


def _list_rasa_examples(examples: YamlNode) -> Iterator[tuple[int, str]]:
    if examples.is_list:
        for example in examples.list_items():
            text_node = example.require_field(example.read_fields(), "text") if example.is_mapping else example
            yield example.node.start_mark.line + 1, text_node.get_text()
        return
    first_line_number = examples.node.start_mark.line + 2  # a block scalar starts on the line after its `|`
    for line_number, line in enumerate(examples.get_text().split("\n"), first_line_number):
        if line.strip():
            yield line_number, line.strip().removeprefix("-")


def _convert_intent_list(fields: Fields, name: str) -> list[Fields] | None:
    """`{"intents": [{"tag": ..., "patterns": [...]}]}` or `{"intents": {"billing": [...]}}`."""
    intents = fields[name]
    if not fields.keys().isdisjoint((*HEADER_NAMES, *CONVERSATION)):  # one row, with its own intents
        return None
    if isinstance(intents, dict):
        intents = [{"intent": label, "examples": examples} for label, examples in intents.items()]
    if not _is_list_of(intents, dict):
        return None
    rows = []
    for position, intent in enumerate(intents, 1):
        converted = _convert_fields(build_record("", intent).fields, _INTENT_CONVERTERS)
        if converted is None:
            raise InputError(f"intent {position} lacks a name or examples. Give it `intent` and a list of `examples`.")
        rows += converted
    return rows


def _convert_intent(fields: Fields, name: str) -> list[Fields] | None:
    """One intent with a list of example texts under `name`."""
    examples = fields[name]
    if not isinstance(examples, list) or not examples:
        return None
    if any(key in TEXT and key not in (name, "description") for key in fields):  # one row, with its own text
        return None
    # Beside `label`, a list under `text` or `utterances` is one row's tokens or dialogue.
    label_names = ("intent", "tag", "name") if name in ("text", "utterances") else ("intent", "tag", "label", "name")
    label = next((fields[label_name] for label_name in label_names if label_name in fields), None)
    texts = [example.get("text") if isinstance(example, dict) else example for example in examples]
    if label is None or not _is_list_of(texts, str) or ("label" in fields and "label" not in label_names):
        return None
    return [{"input": text, "label": label} for text in texts]


def _is_intent_mapping(fields: Fields) -> bool:
    """Return whether `fields` maps class names to texts. A table stored by column has repeated values."""
    if len(fields) < 2 or not fields.keys().isdisjoint(HEADER_NAMES):
        return False
    return all(_is_list_of(texts, str) and len(set(texts)) > len(texts) / 2 for texts in fields.values())


def _convert_label_studio(fields: Fields, name: str) -> list[Fields] | None:
    """A task of a Label Studio JSON export. Each `from_name` is a question."""
    if not isinstance(fields.get("data"), dict) or not isinstance(fields[name], list):
        return None
    votes: defaultdict[str, list[list[str]]] = defaultdict(list)
    try:
        for annotation in fields[name]:
            for result in [] if annotation.get("was_cancelled") else annotation["result"]:
                choices = [result["value"]["rating"]] if result["type"] == "rating" else result["value"]["choices"]
                votes[result["from_name"]].append([convert_to_text(choice) for choice in choices])
    except AttributeError, KeyError, TypeError:
        raise InputError("an annotation is not of type `choices` or `rating`. Export only those.") from None
    labels = {question: _merge_votes(question_votes) for question, question_votes in votes.items()}
    return [fields["data"] | {"labels": labels, "_original": fields}]


def _merge_votes(votes: list[list[str]]) -> Any:
    """Return the choices on which annotators agree, or else the fraction of annotators for each choice."""
    if all(set(choices) == set(votes[0]) for choices in votes):
        return votes[0][0] if len(votes[0]) == 1 else votes[0]
    counts = Counter(choice for choices in votes for choice in choices)
    return {choice: count / len(votes) for choice, count in counts.items()}


def _convert_prodigy(fields: Fields, name: str) -> list[Fields] | None:
    """A Prodigy task. A rejected or ignored task does not tell the correct label."""
    if fields.keys().isdisjoint(("_input_hash", "_task_hash")):
        return None
    answer = convert_to_text(fields[name]).lower()
    if answer in ("reject", "ignore"):
        return []
    if answer != "accept":
        raise InputError(f"a Prodigy task's `answer` must be accept, reject or ignore, got {format_excerpt(answer)}.")
    return [{"input": fields.get("text"), "label": fields.get("accept", fields.get("label")), "_original": fields}]


def _convert_spacy(fields: Fields, name: str) -> list[Fields] | None:
    """spaCy's `cats`, which maps each category to a score."""
    scores = fields[name]
    if not isinstance(scores, dict):
        return None
    other_fields = {key: value for key, value in fields.items() if key != name}
    return [other_fields | {"label": scores}]


def _convert_trl_conversation(fields: Fields, name: str) -> list[Fields] | None:
    """TRL's conversational types, whose `prompt` and `completion` are lists of messages."""
    prompt = fields[name]
    if not _is_list_of(prompt, dict) or prompt[0].keys().isdisjoint(("role", "from")):
        return None
    completion = fields.get("completion") or []
    if not isinstance(completion, list):
        completion = [{"role": "assistant", "content": completion}]
    other_fields = {key: value for key, value in fields.items() if key not in (name, "completion")}
    return [other_fields | {"messages": prompt + completion}]


def _is_list_of(value: object, item_type: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, item_type) for item in value)


Converter = Callable[[Fields, str], list[Fields] | None]
"""Takes a record's fields and the name that selected it. Returns None if the record is not in its format."""

_INTENT_CONVERTERS: dict[str, Converter] = dict.fromkeys(
    ("examples", "patterns", "utterances", "training_phrases", "text"), _convert_intent
)
_CONVERTERS: dict[str, Converter] = {
    "annotations": _convert_label_studio,
    "answer": _convert_prodigy,
    "cats": _convert_spacy,
    "intents": _convert_intent_list,
    "prompt": _convert_trl_conversation,
    **_INTENT_CONVERTERS,
}
