"""Generating training examples from a protocol alone, resumably."""

import math
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from finetune.agents.chat import extract_text
from finetune.agents.log import append_row
from finetune.errors import InputError, format_excerpt
from finetune.schema.labels import OUT_OF_SCOPE, normalize_label
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row
from finetune.teacher.base import strip_brackets
from finetune.teacher.chat_teacher import (
    ChatTeacher,
    build_response_format,
    describe_protocol,
    parse_json_response,
    quote_as_json,
)
from finetune.teacher.records import Record, build_record, iterate_records, lock_output_file
from finetune.teacher.workers import create_progress_bar, start_workers, update_progress_bar
from finetune.utils.sanitize import sanitize_text

MAX_BATCH_SIZE = 10
MAX_UNPRODUCTIVE_REQUESTS = 4
_RECENT_EXAMPLE_COUNT = 12
_TEMPERATURE = 0.9
_LABEL_STYLES = (
    "Make them typical, each about a different situation.",
    "Include a negation in each (not, never, don't), such that the correct answer is still {label}.",
    "Make them near misses: use words that suggest {other_label}, such that the correct answer is still {label}.",
    "Make them short and informal, as if typed in a hurry.",
    "Make them long, with specific details, and avoid the words of the label's name.",
)
_OUT_OF_SCOPE_STYLES = (
    "Make them about unrelated subjects, a different one for each.",
    "Make them near misses: in the same domain and style, but covered by none of the labels.",
    "Make them greetings, small talk and fragments.",
)


@dataclass(frozen=True)
class _Category:
    """One label of one question. An empty `question_name` stands for out-of-scope input."""

    question_name: str = ""
    label: str = OUT_OF_SCOPE


@dataclass(frozen=True)
class GenerationResult:
    generated_count: int
    errors: list[str]
    """One for each label that has fewer rows than requested."""


def generate_rows(
    teacher: ChatTeacher, output_file: Path, *, rows_per_label: int, out_of_scope: bool, concurrency: int
) -> GenerationResult:
    """Append distinct examples to `output_file` until each label of the teacher's protocol has `rows_per_label`.

    Args:
        teacher: The model that writes the examples.
        output_file: A new file, or the output of an earlier run.
        rows_per_label: The number of examples for each label of each question.
        out_of_scope: Also generate that many out-of-scope examples.
        concurrency: The maximum number of concurrent requests.

    Raises:
        InputError: If `output_file` has other content.
        RemoteError: If the teacher is unavailable. The rows generated so far are in `output_file`.
    """
    protocol = teacher.protocol
    categories = [_Category(name, label) for name, question in protocol.questions.items() for label in question.labels]
    if out_of_scope and OUT_OF_SCOPE not in protocol.labels:
        categories.append(_Category())
    with lock_output_file(output_file):
        generator = _Generator(teacher, output_file, rows_per_label)
        missing_count = sum(map(generator.count_missing, categories))
        with create_progress_bar(missing_count) as progress, start_workers(teacher, concurrency) as executor:
            try:
                outcomes = executor.map(lambda category: generator.fill_category(category, progress), categories)
                errors = [error for error in outcomes if error]
            finally:
                generator.stopped.set()
    return GenerationResult(missing_count - sum(map(generator.count_missing, categories)), errors)


class _Generator:
    """Categories are filled concurrently. Each one's requests are sequential, so that they can list its examples."""

    def __init__(self, teacher: ChatTeacher, output_file: Path, rows_per_label: int) -> None:
        self._teacher = teacher
        self._output_file = output_file
        self._rows_per_label = rows_per_label
        self._examples: defaultdict[_Category, list[str]] = defaultdict(list)
        self._lock = threading.Lock()
        self.stopped = threading.Event()
        protocol = teacher.protocol
        rules = [rule for question in protocol.questions.values() for rule in question.decisions.values()]
        # A weak teacher copies the prompt, and its label names and descriptions are not examples.
        copied_texts = [protocol.instruction, *map(strip_brackets, protocol.labels), *(r.description for r in rules)]
        self._digests = set(map(_compute_digest, copied_texts))
        for record in iterate_records(output_file, "generated"):
            self._examples[_get_category(record)].append(record["input"])
            self._digests.add(_compute_digest(record["input"]))

    def count_missing(self, category: _Category) -> int:
        return max(0, self._rows_per_label - len(self._examples[category]))

    def fill_category(self, category: _Category, progress: tqdm) -> str | None:
        """Return an error message if the teacher stops producing new examples."""
        styles = _LABEL_STYLES if category.question_name else _OUT_OF_SCOPE_STYLES
        batch_size = min(MAX_BATCH_SIZE, math.ceil(self._rows_per_label / len(styles)))
        request_index = len(self._examples[category]) // batch_size
        unproductive_count = 0
        while self.count_missing(category) and not self.stopped.is_set():
            example_count = min(batch_size, self.count_missing(category))
            prompt = self._build_prompt(category, example_count, styles, request_index)
            request_index += 1
            try:
                added_count = self._add_examples(category, self._request_examples(prompt), example_count)
                cause = "the teacher repeats its examples."
            except InputError as error:
                added_count = 0
                cause = str(error)
            update_progress_bar(progress, self._teacher, added_count)
            unproductive_count = 0 if added_count else unproductive_count + 1
            if unproductive_count == MAX_UNPRODUCTIVE_REQUESTS:
                name = f"{category.question_name} {category.label}".strip()
                return f"{name} has {len(self._examples[category])} of {self._rows_per_label} rows: {cause}"
        return None

    def _build_prompt(self, category: _Category, example_count: int, styles: tuple[str, ...], index: int) -> str:
        style = styles[index % len(styles)]
        if category.question_name:
            requirement = _describe_category(category, self._teacher.protocol)
            labels = self._teacher.protocol.questions[category.question_name].labels
            position = labels.index(category.label)
            other_labels = [*labels[position + 1 :], *labels[:position]] or ["[another label]"]
            other_label = other_labels[index // len(styles) % len(other_labels)]
            style = style.format(label=strip_brackets(category.label), other_label=strip_brackets(other_label))
        else:
            requirement = "that are out of scope: none of the labels applies to them"
        prompt = f"Write {example_count} different inputs {requirement}. {style}"
        if recent_examples := self._examples[category][-_RECENT_EXAMPLE_COUNT:]:
            prompt += f"\nDo not repeat or paraphrase these: {quote_as_json(recent_examples)}"
        return prompt

    def _request_examples(self, prompt: str) -> list[str]:
        system_prompt = (
            "You write training examples for this classifier.\n\n"
            f"{describe_protocol(self._teacher.protocol)}\n\n"
            "Each example is a realistic input, exactly as the classifier would receive it, with no label or comment. "
            'Respond with only a JSON object whose key "examples" is a list of strings.'
        )
        choice = self._teacher.model.create_completion(
            [{"role": "system", "content": system_prompt}, {"role": "user", "content": prompt}],
            response_format=build_response_format(
                "examples", {"examples": {"type": "array", "items": {"type": "string"}}}
            ),
            temperature=_TEMPERATURE,
        )
        text = extract_text(choice["message"])
        content = parse_json_response(text)
        examples = content.get("examples") if isinstance(content, dict) else content
        if not isinstance(examples, list) or not all(isinstance(example, str) for example in examples):
            raise InputError(f"the teacher answered {format_excerpt(text, 100)}, not a list of strings.")
        return examples

    def _add_examples(self, category: _Category, examples: list[str], max_count: int) -> int:
        targets = {category.question_name: {category.label: 1.0}} if category.question_name else {}
        added_count = 0
        with self._lock:
            for text in filter(None, map(sanitize_text, examples)):
                digest = _compute_digest(text)
                if digest in self._digests or added_count == max_count:
                    continue
                row = Row("", input=text)
                append_row(self._output_file, build_record(row, targets, self._teacher.protocol, "generated", False))
                self._digests.add(digest)
                self._examples[category].append(text)
                added_count += 1
        return added_count


def _describe_category(category: _Category, protocol: Protocol) -> str:
    question = protocol.questions[category.question_name]
    description = question.decisions[category.label].description
    label = strip_brackets(category.label) + (f" ({description})" if description else "")
    exclusivity = ", and no other label" if question.is_multilabel else ""
    return f'for which the correct value of "{category.question_name}" is {label}{exclusivity}'


def _compute_digest(text: str) -> int:
    """Ignore letter case, spacing and final punctuation."""
    return Row("", input=text.rstrip(".?!。 ")).digest


def _get_category(record: Record) -> _Category:
    for name, target in record.get("labels", {}).items():
        return _Category(name, normalize_label(str(target[0] if isinstance(target, list) and target else target)))
    return _Category()
