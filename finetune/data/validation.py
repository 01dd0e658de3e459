"""Validation of labelled data. It needs no model, and runs before one is loaded."""

from finetune.data.answers import LEADING_LABEL, is_free_text
from finetune.data.columns import Columns
from finetune.data.label_checks import find_conflicting_duplicates, find_similar_labels
from finetune.data.labelled_data import LabelledData
from finetune.data.readers import DataSource, get_source_name, list_sources
from finetune.data.resolution import Example, resolve_rows
from finetune.data.rows import read_examples
from finetune.errors import format_excerpt, format_list
from finetune.schema.labels import MAX_LABELS
from finetune.schema.protocol import DEFAULT_QUESTION, MAX_QUESTIONS, Protocol
from finetune.schema.row import Row

RARE_LABEL_ROWS = 5


def load_labelled_rows(
    source: DataSource, columns: Columns, protocol: Protocol | None, split: str = "train"
) -> LabelledData:
    """Read `source` and resolve each row's targets and reply.

    Args:
        source: A path, a list of paths or a Python object.
        columns: The columns that flags select.
        protocol: The questions and labels to validate against. If None, they are inferred.
        split: The split of a Hub data set whose id names none.

    Returns:
        The valid rows, with an entry in `errors` for each invalid one.

    Raises:
        InputError: If a source as a whole is unreadable.
    """
    question_names = [name for name in protocol.questions if name != DEFAULT_QUESTION] if protocol else []
    examples = list(read_examples(source, columns, labelled=True, split=split, question_names=question_names))
    data = LabelledData(total=len(examples), declared_protocol=protocol)
    data.errors = _find_source_errors(_format_source(source), examples, protocol)
    if not data.errors:
        resolve_rows(data, examples)
    return data


def check_training_data(source: DataSource, columns: Columns, protocol: Protocol | None) -> LabelledData:
    """`load_labelled_rows`, with errors and warnings about label distributions that would impair training."""
    data = load_labelled_rows(source, columns, protocol)
    source_name = _format_source(source)
    if sum(map(len, data.question_labels.values())) > MAX_LABELS:
        data.errors.append(
            f"{source_name}:1: there are over {MAX_LABELS:,} labels. Merge some, or pass --label_column."
        )
        return data
    if len(data.question_types) > MAX_QUESTIONS:
        data.errors.append(f"{source_name}:1: there are over {MAX_QUESTIONS} questions. Remove some.")
        return data
    if data.rows and not data.question_types:
        data.errors.append(f"{source_name}:1: every row is out of scope. Add labelled rows, or pass --protocol.")
    for name in data.question_types:
        _check_label_counts(data, name, source_name)
    data.warnings += find_conflicting_duplicates(data.rows)
    return data


def _check_label_counts(data: LabelledData, name: str, source_name: str) -> None:
    counts = data.question_counts[name]
    has_one_question = len(data.question_types) == 1
    prefix = "" if has_one_question else f"{name}: "
    locations = {label: row.location for row in reversed(data.rows) for label in row.targets.get(name, ())}
    if not data.errors and (has_one_question or len(data.question_labels[name]) < 2):
        if data.question_types[name] != "multilabel" and len(locations) == 1:
            [(label, location)] = locations.items()
            data.errors.append(f"{location}: {prefix}every row has the label {label}. Add rows of another.")
        elif not data.question_labels[name]:
            data.errors.append(f"{source_name}:1: {prefix}every list of labels is empty. Add rows with labels.")
    if not data.declared_protocol:
        for rare, common in find_similar_labels(counts):
            data.warnings.append(
                f"{locations[rare]}: {prefix}{rare} ({counts[rare]} rows) is similar to {common} "
                f"({counts[common]} rows). If you meant {common}, correct it."
            )
    unused_labels = [label for label in data.question_labels[name] if label not in locations]
    if data.rows and unused_labels:
        data.warnings.append(f"{source_name}: {prefix}no row has {format_list(unused_labels)}. Add rows.")
    rare_labels = [f"{label} ({count})" for label, count in counts.items() if count < RARE_LABEL_ROWS]
    if rare_labels:
        data.warnings.append(
            f"{source_name}: {prefix}rare labels, with under {RARE_LABEL_ROWS} rows: {format_list(rare_labels)}. "
            "Add rows."
        )


def _format_source(source: DataSource) -> str:
    return format_list([get_source_name(part) for part in list_sources(source)])


def _find_source_errors(source_name: str, examples: list[Example], protocol: Protocol | None) -> list[str]:
    """Return the errors that apply to the data set as a whole, in place of one for each row."""
    if not examples:
        return [f"{source_name}:1: there are no rows. Check that this is the right file."]
    invalid_rows = [row for row, _ in examples if row.error]
    if len(invalid_rows) == len(examples) > 1 and len({row.error for row in invalid_rows}) == 1:
        return [f"{invalid_rows[0].location} (and every other row): {invalid_rows[0].error}"]
    rows = [row for row, _ in examples if not row.error and not row.out_of_scope]
    if protocol or not rows or any(raw_targets for _, raw_targets in examples):
        return []
    cause = _explain_missing_labels(rows)
    if not cause:
        return []
    fix = "Start each output with a label such as [CONFIRM], add a `label` column, or pass --label_column."
    errors = [f"{row.location}: {row.error}" for row in invalid_rows]
    return [*errors, f"{rows[0].location}: the file has no labels: {cause}. {fix}"]


def _explain_missing_labels(rows: list[Row]) -> str:
    if any(row.label for row in rows) or any(LEADING_LABEL.match(row.reply) for row in rows):
        values = [row.label for row in rows if row.label and not row.label.startswith("[")]
    else:
        values = [row.reply for row in rows if row.reply]
        if not values:
            return "no field or column holds them"
        free_texts = [value for value in values if is_free_text(value)]
        if len(free_texts) > len(values) / 10:
            return f"its outputs are free text, such as {format_excerpt(free_texts[0])}"
    if len(values) >= 20 and len(set(values)) > 0.9 * len(values):
        return f"nearly every row has a value of its own, such as {format_excerpt(values[0])}"
    return ""
