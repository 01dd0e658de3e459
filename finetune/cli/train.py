"""Train a decision model. Any flag of transformers' TrainingArguments is accepted too."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from finetune.cli.options import Parser, create_unknown_option_error
from finetune.errors import InputError
from finetune.training.config import TrainConfig
from finetune.utils.files import YamlNode, resolve_packaged_file


def run_command(argv: Sequence[str]) -> int:
    parser = Parser("train", __doc__, TrainConfig)
    parser.usage = "finetune train [CONFIG.yaml] [--option VALUE ...]"
    options: dict[str, Any] = {"trainer": {}}
    if argv and not argv[0].startswith("-"):
        for name, node in YamlNode.load(resolve_packaged_file("configs", argv[0])).read_fields().items():
            values = [item.get_text() for item in node.list_items()]
            try:
                _parse_flags(parser, [f"--{name}={values[0]}"] if len(values) == 1 else [f"--{name}", *values], options)
            except InputError as error:
                raise node.create_error(str(error)) from None
        argv = argv[1:]
    _parse_flags(parser, argv, options)
    config = TrainConfig(**options)
    from finetune.calibration.model_card import format_calibration_summary, format_training_summary
    from finetune.training.start import train

    if checkpoint := train(config):
        lines = [*format_training_summary(checkpoint), *format_calibration_summary(checkpoint)]
        print(*lines, f"Saved to {checkpoint.folder}", sep="\n")
    return 0


def _parse_flags(parser: Parser, words: Sequence[str], options: dict[str, Any]) -> None:
    """Update `options`. The flags of `TrainingArguments` go into its `trainer` entry."""
    values, remaining_words = parser.parse_known_options(words)
    options |= values
    if not remaining_words:
        return
    from transformers import HfArgumentParser, TrainingArguments

    trainer_flags = [f"--{field.name}" for field in fields(TrainingArguments)]
    flags = [word.partition("=")[0] for word in remaining_words if word.startswith("--")]
    if unknown := [flag for flag in flags if flag not in trainer_flags]:
        raise create_unknown_option_error(unknown[0], parser.flags + trainer_flags)
    trainer_parser: Any = HfArgumentParser(TrainingArguments)  # type: ignore[arg-type]
    trainer_parser.error = parser.error
    parsed = vars(trainer_parser.parse_args(remaining_words))
    options["trainer"] |= {flag[2:]: parsed[flag[2:]] for flag in flags}
