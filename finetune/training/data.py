"""A run's data, tokenized and split before any weights are loaded."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import numpy as np

from finetune.checkpoint.base_model import read_config
from finetune.checkpoint.encoder_types import is_encoder_config
from finetune.checkpoint.format import Checkpoint, InputProfile
from finetune.data.groups import assign_group_ids, has_many_instructions
from finetune.data.rows import build_row
from finetune.errors import InputError
from finetune.model.added_tokens import extend_tokenizer
from finetune.model.decision_model import get_context_length
from finetune.model.encoder_model import get_encoder_context_length, load_encoder_tokenizer
from finetune.model.packing import Example
from finetune.schema.labels import format_label_words
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row
from finetune.stats.targets import TargetTable
from finetune.text.structured import parse_json_object
from finetune.text.tokenization import Prompt, Renderer
from finetune.text.traces import is_call_prompt
from finetune.training.config import TrainConfig
from finetune.training.splits import Splits, make_splits

logger = logging.getLogger(__name__)

_MAX_STORED_INSTRUCTIONS = 32
_MAX_STORED_INSTRUCTION_CHARACTERS = 300


@dataclass(frozen=True)
class TrainingData:
    """`rows`, `examples`, `table` and `groups` hold the user's in-scope rows, then those made from the protocol."""

    protocol: Protocol
    tokenizer_json: str
    renderer: Renderer
    inputs: InputProfile
    rows: list[Row]
    examples: list[Example]
    table: TargetTable
    groups: np.ndarray
    splits: Splits
    protocol_indices: list[int]
    """The rows that are a label's name or description."""
    outlier_prompts: list[Prompt]

    @property
    def reply_labels(self) -> list[str]:
        return sorted({self.rows[index].label for index in self.splits.train if self.examples[index].reply})

    def compute_digest(self) -> str:
        """Hash all that a resumed run needs to be the same."""
        splits = self.splits.train, self.splits.held_out, self.splits.certifying
        digest = sha256(json.dumps(splits).encode())
        for row, example in zip(self.rows, self.examples, strict=True):
            digest.update(json.dumps([example.prompt.ids, example.reply, row.targets], sort_keys=True).encode())
        return digest.hexdigest()

    def get_probe_labels(self) -> tuple[list[int], dict[int, int]]:
        """Return the training rows of the question that has the most, and a class for each of them."""
        train = np.array(self.splits.train or self.protocol_indices)
        name = max(self.protocol.questions, key=lambda name: self.table.is_present[name][train].sum())
        indices = train[self.table.is_present[name][train]]
        labels = self.table.get_labels(name, indices)
        labels = labels if labels.ndim == 1 else self.table.assign_strata()[indices]
        return indices.tolist(), dict(zip(indices.tolist(), labels.tolist(), strict=True))


def has_structured_inputs(rows: list[Row]) -> bool:
    sample = rows[:: 1 + len(rows) // 100]
    return sum(parse_json_object(row.input) is not None for row in sample) > len(sample) / 2


def needs_reply(row: Row, protocol: Protocol, config: TrainConfig) -> bool:
    """Return whether a decoder would learn the row's reply. A fixed reply takes its place."""
    rule = protocol.first_question.decisions.get(row.label)
    return bool(row.reply and rule and rule.reply is None and config.reply_weight > 0 and config.method != "head")


def prepare_data(
    config: TrainConfig,
    rows: list[Row],
    protocol: Protocol,
    base_directory: Path,
    seed: int,
    previous: Checkpoint | None = None,
) -> TrainingData:
    """`previous` is the checkpoint of `--init_from`, whose prompt format is kept."""
    outliers = [row for row in rows if row.out_of_scope]
    rows = [row for row in rows if not row.out_of_scope]
    inputs = previous.inputs if previous else _describe_inputs(rows, protocol)
    tokenizer_json, renderer = _create_renderer(config, rows, protocol, base_directory, previous)
    prompts = renderer.render(rows)
    if truncated := [row.location for row, prompt in zip(rows, prompts, strict=True) if prompt.truncated]:
        max_length = renderer.format.max_length
        logger.warning("Truncated %d prompts to %d tokens, the first at %s.", len(truncated), max_length, truncated[0])
    groups = assign_group_ids(rows, inputs.grouped_by_instruction)
    certifies = protocol.has_guarantees or config.min_precision is not None
    splits = make_splits(
        TargetTable(rows, protocol).assign_strata().tolist(),
        groups,
        config.held_out_share,
        config.calibration_share if certifies else 0,
        seed,
        [row.can_certify for row in rows],
    )
    user_row_count = len(rows)
    if not inputs.grouped_by_instruction and not inputs.trained_on_calls and not inputs.trained_on_objects:
        for row, prompt in _render_protocol_rows(protocol, renderer, has_rows=bool(rows)):
            rows.append(row)
            prompts.append(prompt)
    learns_replies = not renderer.format.is_encoder and not previous
    examples = [
        Example(prompt, index, renderer.render_reply(row, prompt))
        if learns_replies and needs_reply(row, protocol, config)
        else Example(prompt, index)
        for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True))
    ]
    protocol_indices = list(range(user_row_count, len(rows)))
    return TrainingData(
        protocol=protocol,
        tokenizer_json=tokenizer_json,
        renderer=renderer,
        inputs=inputs,
        rows=rows,
        examples=examples,
        table=TargetTable(rows, protocol),
        groups=np.array(groups + protocol_indices),
        splits=splits,
        protocol_indices=protocol_indices,
        outlier_prompts=renderer.render(outliers),
    )


def _create_renderer(
    config: TrainConfig, rows: list[Row], protocol: Protocol, base_directory: Path, previous: Checkpoint | None
) -> tuple[str, Renderer]:
    is_encoder = is_encoder_config(read_config(base_directory))
    context_length = (get_encoder_context_length if is_encoder else get_context_length)(base_directory)
    if (config.max_length or 0) > context_length:
        raise InputError(
            f"--max_length must be at most the model's {context_length:,} tokens, got {config.max_length}."
        )
    instructions = {row.instruction or protocol.instruction for row in rows}
    options = {
        "max_length": config.max_length or context_length,
        "context_length": context_length,
        "truncate": config.truncate,
        "instruction": next(iter(instructions)) if len(instructions) == 1 else protocol.instruction,
        "omit_instruction": is_encoder and len(instructions) <= 1,
    }
    if is_encoder:
        tokenizer_json, prompt_format = load_encoder_tokenizer(base_directory, **options)
    else:
        tokenizer_json, prompt_format = extend_tokenizer(base_directory, protocol.labels, **options)
    if previous is None:
        return tokenizer_json, Renderer(tokenizer_json, prompt_format)
    truncate = config.truncate or previous.prompt_format.truncate
    prompt_format = replace(previous.prompt_format, labels=prompt_format.labels, truncate=truncate)
    return tokenizer_json, Renderer(tokenizer_json, prompt_format, previous.create_renderer().policy)


def _describe_inputs(rows: list[Row], protocol: Protocol) -> InputProfile:
    labels_by_instruction: dict[str, set[str]] = {}
    for row in rows:
        labels_by_instruction.setdefault(row.instruction or protocol.instruction, set()).add(row.label)
    # A few short questions with labels of their own are stored, so that a server knows what it may be asked.
    are_questions = 1 < len(labels_by_instruction) <= _MAX_STORED_INSTRUCTIONS and all(
        0 < len(text) <= _MAX_STORED_INSTRUCTION_CHARACTERS for text in labels_by_instruction
    )
    stored = {text: sorted(labels) for text, labels in labels_by_instruction.items() if len(labels) > 1}
    has_own_labels = len(protocol.questions) == 1 and any(labels != protocol.labels for labels in stored.values())
    return InputProfile(
        instruction_count=max(1, len(labels_by_instruction)),
        labels_by_instruction=stored if are_questions and has_own_labels else {},
        grouped_by_instruction=has_many_instructions(rows),
        # One verdict alone teaches nothing about which calls to allow.
        trained_on_calls=len({row.label for row in rows if is_call_prompt(row.instruction, row.input)}) > 1,
        trained_on_objects=has_structured_inputs(rows),
    )


def _render_protocol_rows(protocol: Protocol, renderer: Renderer, has_rows: bool) -> Iterator[tuple[Row, Prompt]]:
    """Yield each label's name and description as rows, which help where a label has few others."""
    for name, question in protocol.questions.items():
        is_named_by_topic = question.type in ("choice", "multilabel")
        for label in question.labels:
            texts = [format_label_words(label).capitalize(), question.decisions[label].description]
            if not is_named_by_topic:  # "True" or "2" says nothing about the input
                texts = [] if has_rows else [texts[1] or texts[0]]
            for text in filter(str.strip, texts):
                row = replace(build_row("protocol", "", text), targets={name: {label: 1.0}})
                try:
                    yield row, renderer.render([row])[0]
                except InputError as error:
                    if not has_rows:
                        raise
                    logger.warning("Not training on the name or description of %s: %s", label, error)
