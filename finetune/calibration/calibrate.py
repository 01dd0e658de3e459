"""`finetune calibrate`: calibrating an existing checkpoint on new rows."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from finetune.calibration.calibrator import CalibrationData, Calibrator
from finetune.calibration.model_card import format_model_card
from finetune.checkpoint.format import MANIFEST, MODEL_CARD, SEEN_ROWS, Checkpoint
from finetune.checkpoint.seen_rows import KEY_FILE_VARIABLE, copy_seen_rows, find_seen_rows, get_key_path
from finetune.data.columns import Columns
from finetune.data.groups import assign_group_ids, has_many_instructions
from finetune.data.readers import DataSource
from finetune.data.validation import load_labelled_rows
from finetune.errors import InputError
from finetune.schema.protocol import Protocol
from finetune.schema.protocol_file import load_protocol
from finetune.schema.row import Row
from finetune.stats.certification import format_guarantee
from finetune.stats.folds import split_folds
from finetune.stats.targets import TargetTable
from finetune.utils.atomic_io import lock_directory

logger = logging.getLogger(__name__)


def calibrate(
    model_path: str,
    dataset_path: DataSource,
    columns: Columns | None = None,
    *,
    protocol: str | None = None,
    min_precision: float | None = None,
    out_of_scope: bool | None = None,
    device: str = "auto",
    base_model: str | None = None,
    allow_uncertified: bool = False,
    assume_unseen: bool = False,
) -> Checkpoint:
    """Calibrate a checkpoint on new rows and rewrite it. The options are those of `finetune calibrate`.

    Raises:
        InputError: If the rows are invalid, or a guarantee cannot be certified. The checkpoint is then unchanged.
    """
    if not 0 <= (min_precision or 0) < 1:
        raise InputError(f"--min_precision must be a fraction below 1, such as 0.95, got {min_precision}.")
    if not Path(model_path).is_dir():
        raise InputError(f"{model_path}: no such directory. Calibration rewrites a checkpoint, so it must be local.")
    Checkpoint.load(model_path)  # before a lock file is left in a directory that is not a checkpoint
    with lock_directory(Path(model_path)):
        checkpoint = previous = Checkpoint.load(model_path)
        if protocol:
            checkpoint = replace(checkpoint, protocol=_load_compatible_protocol(protocol, checkpoint.protocol))
        if min_precision is None:
            min_precision = checkpoint.calibration.min_precision
        rows = load_labelled_rows(dataset_path, columns or Columns(), checkpoint.protocol).get_valid_rows()
        certifies = checkpoint.protocol.has_guarantees or bool(min_precision)
        rows = _drop_seen_rows(rows, checkpoint, certifies, assume_unseen)
        data = _build_calibration_data(rows, checkpoint)
        calibrator = Calibrator(checkpoint, data, device, base_model)
        if out_of_scope is None:
            out_of_scope = bool(calibrator.scorer.detector) or checkpoint.training.get("out_of_scope", True)
        if not out_of_scope:
            calibrator.scorer.detector = None
        elif calibrator.scorer.detector is None or data.outlier_prompts:
            calibrator.fit_detector()
        else:
            calibrator.refit_detector_threshold()
        checkpoint, files = calibrator.finish_calibration(min_precision, measure_all_precisions=True)
        if not allow_uncertified:
            _check_certified(previous, checkpoint)
        checkpoint = replace(checkpoint, training=checkpoint.training | {"out_of_scope": out_of_scope})
        files[SEEN_ROWS] = copy_seen_rows(checkpoint)
        files[MODEL_CARD] = format_model_card(checkpoint).encode()
        return checkpoint.save(files, checkpoint.folder)


def _load_compatible_protocol(name_or_path: str, current: Protocol) -> Protocol:
    def list_columns(protocol: Protocol) -> list[tuple[str, str, list[str]]]:
        return [(name, question.type, question.labels) for name, question in protocol.questions.items()]

    protocol = load_protocol(name_or_path)
    if list_columns(protocol) != list_columns(current):
        raise InputError(
            f"{name_or_path}: its questions or labels differ from those in {MANIFEST}. New labels need training."
        )
    return protocol


def _build_calibration_data(rows: list[Row], checkpoint: Checkpoint) -> CalibrationData:
    renderer = checkpoint.create_renderer()
    outlier_prompts = renderer.render([row for row in rows if row.out_of_scope])
    location = rows[0].location
    if not (rows := [row for row in rows if not row.out_of_scope]):
        raise InputError(f"{location}: every new row is out of scope. Add labelled rows.")
    table = TargetTable(rows, checkpoint.protocol)
    if missing := [name for name, mask in table.is_present.items() if not mask.any()]:
        raise InputError(f"{location}: no new row answers the question {missing[0]!r}. Add rows that do.")
    groups = np.array(assign_row_groups(rows, checkpoint))
    indices = np.arange(len(rows))
    folds = split_folds(table.assign_strata(), groups) or split_folds(table.assign_strata(), indices) or [indices]
    certifying = indices[[row.can_certify for row in rows]]
    return CalibrationData(renderer.render(rows), table, groups, indices, folds, certifying, outlier_prompts)


def _check_certified(previous: Checkpoint, calibrated: Checkpoint) -> None:
    """An uncertified guarantee overrides every decision that it applies to, which disables a working model."""
    already = {(old.question, old.label, old.kind) for old in previous.calibration.guarantees if old.threshold is None}
    failures = [
        format_guarantee(new)
        for new in calibrated.calibration.guarantees
        if new.threshold is None and (new.question, new.label, new.kind) not in already
    ]
    if failures:
        fix = f"{previous.folder} is unchanged. Pass --allow_uncertified True to save it in that state."
        raise InputError("\n".join([*failures, fix]))


def assign_row_groups(rows: Sequence[Row], checkpoint: Checkpoint) -> list[int]:
    return assign_group_ids(rows, checkpoint.inputs.grouped_by_instruction or has_many_instructions(rows))


def _drop_seen_rows(rows: list[Row], checkpoint: Checkpoint, certifies: bool, assume_unseen: bool) -> list[Row]:
    """A model is overconfident on its training rows, so they would certify guarantees that it cannot keep."""
    is_seen = find_seen_rows(rows, checkpoint, ["trained", "held_out"] if certifies else ["trained"])
    if is_seen is None:
        if assume_unseen:
            return rows
        raise InputError(
            f"{checkpoint.folder} was trained with another key than {get_key_path()}, so its training rows cannot be "
            f"left out. Set {KEY_FILE_VARIABLE} to the key file of the machine that trained it, or pass "
            "--assume_unseen True if none of these rows was used in training."
        )
    if is_seen.all():
        raise InputError(f"{rows[0].location}: the model saw all of these rows in training. Calibrate on new ones.")
    if is_seen.any():
        location = rows[int(is_seen.argmax())].location
        logger.warning("Leaving out %d rows that the model saw in training, the first at %s.", is_seen.sum(), location)
    return list(compress(rows, ~is_seen))
