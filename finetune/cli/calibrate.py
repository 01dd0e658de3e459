"""Refit a checkpoint's temperatures, thresholds and quantization margins on new rows, and rewrite it."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune.cli.options import CheckpointOptions, Parser
from finetune.data.options import DataConfig
from finetune.utils.options import declare_option


@dataclass
class Options(DataConfig, CheckpointOptions):
    protocol: str | None = declare_option(None, "a protocol with the same labels and new guarantees or replies")
    min_precision: float | None = declare_option(
        None, "certify this accuracy on the answers that do not abstain; 0 removes it"
    )
    out_of_scope: bool | None = declare_option(
        None, "abstain on input that is unlike these rows; by default as in training"
    )
    allow_uncertified: bool = declare_option(False, "save the checkpoint even if a guarantee cannot be certified")
    assume_unseen: bool = declare_option(
        False, "without the key from training: none of these rows was used in training"
    )


def run_command(argv: Sequence[str]) -> int:
    options = Parser("calibrate", __doc__, Options).parse_options(argv, Options)
    options.require_data()
    from finetune.calibration.calibrate import calibrate
    from finetune.calibration.model_card import format_calibration_summary

    checkpoint = calibrate(
        options.require_model_path(),
        options.dataset_path,
        options.columns,
        protocol=options.protocol,
        min_precision=options.min_precision,
        out_of_scope=options.out_of_scope,
        device=options.device,
        base_model=options.base_model,
        allow_uncertified=options.allow_uncertified,
        assume_unseen=options.assume_unseen,
    )
    print(*format_calibration_summary(checkpoint), sep="\n")
    return 0
