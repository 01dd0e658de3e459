"""Export a checkpoint as ONNX, as a sequence classifier, or for transformers' decision pipeline."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from finetune.checkpoint.format import Checkpoint
from finetune.cli.options import CheckpointOptions, Parser
from finetune.data.options import DataConfig
from finetune.data.rows import parse_requests, read_rows
from finetune.errors import InputError
from finetune.utils.options import declare_option

logger = logging.getLogger(__name__)

_MIN_EXPECTED_AGREEMENT = 0.95


@dataclass
class Options(DataConfig, CheckpointOptions):
    output_dir: str = declare_option("", "a new or empty directory")
    format: str = declare_option(
        "onnx",
        "sequence-classification needs --dataset_path or a checkpoint with a token head; transformers needs the latter",
        "onnx",
        "sequence-classification",
        "transformers",
    )
    quantize_bits: str = declare_option("none", "8 stores an ONNX model's layers as int8", "none", "8")
    question: str | None = declare_option(None, "the question for sequence-classification, if there are several")


def run_command(argv: Sequence[str]) -> int:
    options = Parser("export", __doc__, Options).parse_options(argv, Options)
    model_path = options.require_model_path()
    if not options.output_dir:
        raise InputError("no output directory was given. Pass --output_dir DIRECTORY.")
    Checkpoint.load(model_path)  # Report a wrong path before the slow imports.
    rows = None
    if options.has_data:
        rows = parse_requests(read_rows(options.dataset_path, options.columns, labelled=False))
    from finetune.export.run import export_checkpoint

    report = export_checkpoint(
        model_path,
        options.output_dir,
        options.format,
        int8=options.quantize_bits == "8",
        base_model=options.base_model,
        rows=rows,
        question=options.question,
        device=options.device,
    )
    print(f"Saved to {options.output_dir}.")
    if report.max_difference is not None:
        print(f"Its probabilities are within {report.max_difference:.1g} of the checkpoint's.")
    if agreement := report.agreement:
        print(
            f"It predicts the checkpoint's label on {agreement.rate:.1%} of {agreement.row_count:,} rows that its head "
            f"was not fitted to. Probabilities differ by {agreement.mean_difference:.2g} on average."
        )
        if agreement.rate < _MIN_EXPECTED_AGREEMENT:
            logger.warning(
                "The agreement is below %d%%. Pass more rows, train a decoder with --head token, or use --format onnx.",
                100 * _MIN_EXPECTED_AGREEMENT,
            )
    if report.omitted_features:
        print(f"Not exported: {', '.join(report.omitted_features)}.")
    return 0
