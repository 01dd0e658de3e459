"""`train`: the checks that need no model, and only then the slow imports."""

from dataclasses import replace
from pathlib import Path

from finetune.checkpoint.format import Checkpoint
from finetune.data.validation import check_training_data, load_labelled_rows
from finetune.errors import InputError
from finetune.schema.protocol import Protocol, Rule
from finetune.schema.protocol_file import load_declared_protocol
from finetune.schema.row import Row
from finetune.training.config import TrainConfig
from finetune.training.output import check_output_directory
from finetune.training.upload import HubUploader


def train(config: TrainConfig) -> Checkpoint | None:
    """Train, calibrate and save a checkpoint in `config.output_dir`.

    Returns:
        The checkpoint. Under torchrun, processes other than the first return None.

    Raises:
        InputError: If the data, the protocol or an option is invalid, or the output directory holds other work.
    """
    protocol = load_declared_protocol(config.protocol, config.decision_token)
    previous = Checkpoint.load(config.init_from) if config.init_from else None
    rows: list[Row] = []
    if previous:
        config.require_data()
        rows, protocol = _load_continuation_rows(config, protocol, previous)
        if config.min_precision is None:
            config = replace(config, min_precision=previous.calibration.min_precision)
    elif config.has_data:
        data = check_training_data(config.dataset_path, config.columns, protocol)
        rows = data.get_valid_rows()
        protocol = data.protocol
    elif protocol is None:
        raise InputError("there is nothing to train on. Pass --dataset_path FILE, --protocol FILE or both.")
    resume = config.trainer.get("resume_from_checkpoint")
    resume_directory = check_output_directory(Path(config.output_dir), config.overwrite_output_dir, resume)
    uploader = HubUploader(config) if config.trainer.get("push_to_hub") else None
    from finetune.training.pipeline import TrainingPipeline

    checkpoint = TrainingPipeline(config, rows, protocol, resume_directory, previous).run_training()
    if uploader and checkpoint:
        uploader.upload_checkpoint(checkpoint)
    return checkpoint


def _load_continuation_rows(
    config: TrainConfig, protocol: Protocol | None, previous: Checkpoint
) -> tuple[list[Row], Protocol]:
    """Return the rows, of which a later one corrects an earlier one with the same prompt, and the extended protocol."""
    data = load_labelled_rows(config.dataset_path, config.columns, protocol or previous.protocol)
    if data.errors and protocol is None:  # the rows may have new labels
        data = load_labelled_rows(config.dataset_path, config.columns, None)
    rows = data.get_valid_rows()
    questions = dict(previous.protocol.questions)
    for name, labels in data.question_labels.items():
        if protocol is None and name not in questions:
            raise InputError(f"--init_from: {previous.folder} has no question {name!r}. Declare it with --protocol.")
        if protocol is None:
            new_rules = {label: Rule() for label in labels if label not in questions[name].decisions}
            questions[name] = replace(questions[name], decisions={**questions[name].decisions, **new_rules})
    latest: dict[int, Row] = {}
    for row in rows:
        key = replace(row, instruction=row.instruction or previous.prompt_format.instruction).digest
        earlier_targets = latest[key].targets if key in latest and not row.out_of_scope else {}
        latest[key] = replace(row, targets={**earlier_targets, **row.targets})
    return list(latest.values()), protocol or replace(previous.protocol, questions=questions)
