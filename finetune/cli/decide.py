"""Decide on one text, or on each row of a file."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.options import DeciderOptions, Parser
from finetune.data.batching import batch_rows
from finetune.data.columns import Columns
from finetune.data.rows import build_row, parse_requests, read_rows
from finetune.errors import InputError, format_single_line
from finetune.schema.decision import MAX_NEW_TOKENS, Answer, Decision
from finetune.schema.row import Row
from finetune.utils.options import declare_option

if TYPE_CHECKING:
    from finetune.text.tokenization import Prompt

logger = logging.getLogger(__name__)

_MAX_BATCH_ROWS = 1024
_MAX_REPLY_BATCH_ROWS = 256
_MAX_BATCH_CHARACTERS = 4_000_000
_MAX_KEPT_TOKENS = 3_000_000  # the rest of a larger file is tokenized again, which keeps memory bounded


@dataclass
class Options(DeciderOptions):
    text: str | None = None
    instruction: str | None = declare_option(None, "for rows that have none; by default the one from training")
    input_file: str | None = declare_option(None, "rows in any format that `train` reads, or a text a line; - is stdin")
    text_column: list[str] | None = declare_option(None, "the file's input columns, by name or by index from 0")
    reply: bool = declare_option(False, "generate a reply too")
    max_new_tokens: int = declare_option(MAX_NEW_TOKENS, "the maximum reply length")
    json: bool = declare_option(False, "print a line of JSON for each row")


def run_command(argv: Sequence[str]) -> int:
    parser = Parser("decide", __doc__, Options)
    parser.add_argument("text", nargs="?", metavar="TEXT", help="the input")
    options = parser.parse_options(argv, Options)
    kept_prompts: list[list[Prompt]] = []
    if options.input_file:
        if options.text is not None:
            raise InputError("pass a TEXT or --input_file, not both.")
        if Path(options.input_file).is_file():  # a pipe cannot be read twice
            kept_prompts = _validate_file(options)
        batches = _read_batches(options)
    else:
        row = build_row("TEXT", options.instruction or "", options.text or "")
        if row.error:
            raise InputError("there is no text to decide on. Pass a TEXT, or --input_file FILE.")
        batches = iter([[row]])
        options.instruction = None
    decider = None
    for rows, prompts in zip(batches, chain(kept_prompts, repeat(None)), strict=False):
        decider = decider or options.load_decider()
        prompts = prompts or decider.renderer.render(parse_requests(rows, options.instruction))
        decisions = decider.decide_rendered(prompts, options.reply, options.max_new_tokens)
        for row, decision in zip(rows, decisions, strict=True):
            if decision.truncated:
                logger.warning("%s: the prompt was truncated.", row.location)
        print(*(_format_decision(decision, options.json) for decision in decisions), sep="\n", flush=True)
    if decider is None:
        raise InputError(f"{options.input_file}:1: there are no rows. Check that this is the right file.")
    return 0


def _validate_file(options: Options) -> list[list[Prompt]]:
    """Check every row, so that none stops a long job halfway. Return the prompts of the first batches."""
    from finetune.checkpoint.format import Checkpoint

    renderer = None
    errors = []
    kept_prompts = []
    token_count = 0
    for rows in _read_batches(options, quiet=True):
        errors += [f"{row.location}: {row.error}" for row in rows if row.error]
        if errors:
            continue
        if renderer is None:
            checkpoint = Checkpoint.load(options.require_model_path())
            renderer = checkpoint.create_renderer(options.truncate, options.instruction_aliases or ())
        prompts = renderer.render(parse_requests(rows, options.instruction))
        token_count += sum(map(len, prompts))
        if token_count <= _MAX_KEPT_TOKENS:
            kept_prompts.append(prompts)
    if errors:
        raise InputError("\n".join(errors))
    return kept_prompts


def _read_batches(options: Options, quiet: bool = False) -> Iterator[list[Row]]:
    source = str(options.input_file)
    max_rows = _MAX_REPLY_BATCH_ROWS if options.reply else _MAX_BATCH_ROWS
    rows = read_rows(source, Columns(options.text_column or ()), labelled=False, split="test", quiet=quiet)
    return batch_rows(rows, 1 if source == "-" else max_rows, _MAX_BATCH_CHARACTERS)


def _format_decision(decision: Decision, as_json: bool) -> str:
    if as_json:
        return json.dumps(decision.to_dict(), ensure_ascii=False)
    parts = [
        ("" if decision.has_single_answer else f"{name}: ") + _format_answer(answer, decision.out_of_scope)
        for name, answer in decision.answers.items()
    ]
    return format_single_line("  ".join(filter(None, [*parts, decision.reply])))


def _format_answer(answer: Answer, out_of_scope: bool) -> str:
    if answer.abstained:
        prediction = f"; predicted {answer.predicted} {answer.confidence:.3f}" if answer.predicted else ""
        return f"{answer.label} (abstained: {'out of scope' if out_of_scope else 'low confidence'}{prediction})"
    if answer.labels is not None:
        return " ".join(answer.labels) or "none"
    text = f"{answer.label} {answer.probabilities[str(answer.label)]:.3f}"
    if answer.label != answer.predicted:
        text += f" (overriding {answer.predicted} {answer.confidence:.3f})"
    return text
