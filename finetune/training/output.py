"""The output directory: what a run may replace, resume from and delete. It touches only what a run provably wrote."""

import json
import re
from contextlib import suppress
from pathlib import Path

from finetune.checkpoint.format import DATA_FILES, MANIFEST, MODEL_CARD, Checkpoint, is_checkpoint
from finetune.errors import InputError
from finetune.utils.atomic_io import JOURNAL_NAME, remove_staging_directories

RESUME_WEIGHTS = "resume.safetensors"
STEP_MARKER = ".decision-tokens-step"
"""Written first, so that a step whose save was interrupted is still recognized."""
_TRAINER_STATE = "trainer_state.json"
_TRAINER_FILES = re.compile(r"(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|trainer_state\.json")


def is_own_step(directory: Path) -> bool:
    if directory.is_symlink():
        return False
    return (directory / STEP_MARKER).is_file() or (is_checkpoint(directory) and (directory / RESUME_WEIGHTS).is_file())


def list_steps(output_directory: Path) -> list[Path]:
    """Return the `checkpoint-N` directories that this product wrote, oldest first."""
    numbered = [path for path in output_directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(is_own_step, numbered), key=lambda path: int(path.name.removeprefix("checkpoint-")))


def _is_complete_step(step_directory: Path) -> bool:
    """The Trainer writes its state last."""
    try:
        json.loads((step_directory / _TRAINER_STATE).read_bytes())
    except OSError, ValueError:
        return False
    return is_checkpoint(step_directory)


def check_output_directory(output_directory: Path, overwrite: bool, resume: object) -> Path | None:
    """Refuse a run that would replace other work, and return the step directory to resume from, if any."""
    resumes = str(resume).lower() not in ("none", "false")
    finished = is_checkpoint(output_directory)
    # Resuming from a step inside a finished run is a request to finish it again.
    if finished and not overwrite and not resumes:
        raise InputError(
            f"{output_directory} holds a finished run. Use another --output_dir, or pass --overwrite_output_dir True."
        )
    if finished:
        checkpoint = Checkpoint.load(output_directory)
        foreign = [name for name in DATA_FILES if not checkpoint.may_replace(name)]
    else:
        foreign = [name for name in (*DATA_FILES, MODEL_CARD, JOURNAL_NAME) if (output_directory / name).exists()]
    if foreign:
        raise InputError(
            f"{output_directory / foreign[0]} is not from a run, or was edited, and would be replaced. "
            "Move it, or use another --output_dir."
        )
    steps = list_steps(output_directory)
    if not resumes:
        if steps and not overwrite:
            raise InputError(
                f"{output_directory} holds an unfinished run. Pass --resume_from_checkpoint True to continue it, "
                "or --overwrite_output_dir True to start again."
            )
        return None
    if str(resume).lower() == "true":
        if not (complete_steps := list(filter(_is_complete_step, steps))):
            raise InputError(f"{output_directory} holds no saved step. Leave out --resume_from_checkpoint.")
        return complete_steps[-1]
    step = Path(str(resume))
    if not _is_complete_step(step):
        raise InputError(f"{step} is not a complete step. Name a checkpoint-N directory, or pass True for the latest.")
    if (finished or steps) and not overwrite and step.resolve().parent != output_directory.resolve():
        raise InputError(f"{output_directory} holds another run than {step}. Use another --output_dir.")
    return step


def remove_steps(steps: list[Path]) -> None:
    """Delete the files that a save writes. A directory to which the user added others stays, with those."""
    for step in steps:
        (step / _TRAINER_STATE).unlink(missing_ok=True)  # first, so that a half-deleted step is never resumed
        remove_staging_directories(step)
        for path in step.iterdir():
            if path.name in (*DATA_FILES, MANIFEST, RESUME_WEIGHTS) or _TRAINER_FILES.fullmatch(path.name):
                path.unlink()
        (step / STEP_MARKER).unlink(missing_ok=True)
        with suppress(OSError):
            step.rmdir()
