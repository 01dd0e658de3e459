"""Reading passages and queries, with the same readers and sanitizing as classification data."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from finetune.data.readers import Record, read_records
from finetune.errors import InputError, format_excerpt, format_list
from finetune.utils.files import read_lines
from finetune.utils.sanitize import convert_to_text, sanitize_text

_ID_FIELDS = ("id", "_id", "doc_id", "docid", "passage_id")
_TEXT_FIELDS = ("text", "passage", "content", "document", "body", "rule")
_QUERY_FIELDS = ("query", "question", "anchor", "input", "text")
_POSITIVE_ID_FIELDS = ("positive_ids", "positive_id", "passage_id", "doc_id")
_POSITIVE_TEXT_FIELDS = ("positive", "positives", "passage", "answer", "document", "context")

Corpus = dict[str, str]
"""Passage texts by id."""


@dataclass(frozen=True)
class Query:
    location: str
    text: str
    positive_ids: tuple[str, ...]


def read_corpus(source: str) -> Corpus:
    """Read passages. Without an id column, they are numbered from 0.

    Raises:
        InputError: If `source` is empty or has invalid rows. The message lists all of them.
    """
    corpus: Corpus = {}
    errors = []
    has_ids = None
    for index, record in enumerate(read_records(source, (*_ID_FIELDS, *_TEXT_FIELDS, "title"), plain_lines=True)):
        try:
            id_field = _find_field(record, _ID_FIELDS)
            if has_ids is None:
                has_ids = bool(id_field)
            passage_id = _normalize_id(record.fields[id_field]) if id_field else str(index)
            if bool(id_field) != has_ids or not passage_id:
                raise InputError("some passages have an id and some do not. Give each one an id.")
            body = _read_text(record, (*_TEXT_FIELDS, "input"))
            title = convert_to_text(record.fields.get("title"))
            text = f"{title}\n{body}" if title else body
            if corpus.setdefault(passage_id, text) != text:
                raise InputError(f"another passage has the id {format_excerpt(passage_id)}. Change one.")
        except InputError as error:
            errors.append(f"{record.location}: {error}")
    _raise_for_errors(errors, source, len(corpus))
    return corpus


def read_queries(source: str, corpus: Corpus, split: str = "train") -> list[Query]:
    """Read queries with their positive passages.

    Args:
        source: A file or a Hub data set.
        corpus: Resolves `positive_ids`. Passages that the rows give as text are added to it.
        split: The split of a Hub data set.

    Returns:
        The queries. Every passage with the same text as a positive one is also positive.

    Raises:
        InputError: If `source` is empty or has invalid rows. The message lists all of them.
    """
    queries = []
    errors = []
    ids_by_text: dict[str, list[str]] = {}
    for passage_id, passage in corpus.items():
        ids_by_text.setdefault(passage, []).append(passage_id)
    for record in read_records(source, (*_QUERY_FIELDS, *_POSITIVE_ID_FIELDS, *_POSITIVE_TEXT_FIELDS), split=split):
        try:
            text = sanitize_text(_read_text(record, _QUERY_FIELDS))
            passages = _read_positive_texts(record, corpus)
        except InputError as error:
            errors.append(f"{record.location}: {error}")
            continue
        positive_ids = []
        for passage in passages:
            if passage not in ids_by_text:
                passage_id = sha256(passage.encode()).hexdigest()[:16]
                corpus[passage_id] = passage
                ids_by_text[passage] = [passage_id]
            positive_ids += ids_by_text[passage]
        queries.append(Query(record.location, text, tuple(dict.fromkeys(positive_ids))))
    _raise_for_errors(errors, source, len(queries))
    return queries


def read_terms(source: str) -> list[str]:
    """Return the distinct non-empty lines of the file `source`, sanitized."""
    terms = (sanitize_text(line) for line in read_lines(source))
    return list(dict.fromkeys(term for term in terms if term))


def _read_positive_texts(record: Record, corpus: Corpus) -> list[str]:
    passages = []
    if id_field := _find_field(record, _POSITIVE_ID_FIELDS):
        passages = [corpus[passage_id] for passage_id in _parse_ids(record.fields[id_field], corpus)]
    elif text_field := _find_field(record, _POSITIVE_TEXT_FIELDS):
        passages = [convert_to_text(value) for value in _convert_to_list(record.fields[text_field])]
    if not passages or not all(passages):
        raise InputError("the query has no passage. Give it `positive_ids`, or the text as `positive`.")
    return passages


def _parse_ids(value: Any, corpus: Mapping[str, str]) -> list[str]:
    items = _convert_to_list(value)
    if isinstance(value, str) and _normalize_id(value) not in corpus:  # a table cell: 3, 17 or ["3", "17"]
        items = re.findall(r"[^\s,;|\[\]'\"]+", value)
    passage_ids = [_normalize_id(item) for item in items]
    unknown_ids = [format_excerpt(passage_id) for passage_id in passage_ids if passage_id not in corpus]
    if unknown_ids:
        fix = "Correct the id, or add the passage." if corpus else "Pass --corpus_path."
        raise InputError(f"no passage has the id {format_list(unknown_ids)}. {fix}")
    return passage_ids


def _normalize_id(value: Any) -> str:
    return re.sub(r"^(\d+)\.0$", r"\1", convert_to_text(value))  # data frames save 3 as 3.0


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _find_field(record: Record, names: Iterable[str]) -> str | None:
    if record.error:
        raise InputError(record.error)
    return next((name for name in names if name in record.fields), None)


def _read_text(record: Record, names: tuple[str, ...]) -> str:
    field_name = _find_field(record, names)
    if field_name is None:
        raise InputError(f"expected a field `{names[0]}`, got {format_list(list(record.fields))}. Rename one of them.")
    text = convert_to_text(record.fields[field_name])
    if not text:
        raise InputError(f"`{field_name}` is empty. Fill it in, or remove the row.")
    return text


def _raise_for_errors(errors: list[str], source: str, row_count: int) -> None:
    if errors:
        raise InputError("\n".join(errors))
    if not row_count:
        raise InputError(f"{source}:1: there are no rows. Check that this is the right file.")
