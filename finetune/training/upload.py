"""`--push_to_hub`: uploading a finished checkpoint. The Trainer's own upload would include its pickled state."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.checkpoint.format import DATA_FILES, MANIFEST, MODEL_CARD, Checkpoint
from finetune.checkpoint.in_memory import read_shareable_files
from finetune.errors import InputError
from finetune.training.config import TrainConfig
from finetune.utils.hub import cap_hub_timeout

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30


class HubUploader:
    def __init__(self, config: TrainConfig) -> None:
        """Validate the flags and create the repository, so that a missing permission fails before training.

        Raises:
            InputError: If a flag is invalid, the Hub refuses, or the repository is public or holds another model.
        """
        from huggingface_hub import HfApi, get_token
        from huggingface_hub.utils import validate_repo_id

        options = config.trainer
        if options.get("hub_strategy", "end") != "end":
            raise InputError(
                f"--hub_strategy must be end or left out, got {options['hub_strategy']!r}. "
                "Only the finished checkpoint is uploaded."
            )
        if options.get("hub_revision") not in (None, "main"):
            raise InputError(f"--hub_revision must be main or left out, got {options['hub_revision']!r}.")
        name = options.get("hub_model_id") or Path(config.output_dir).resolve().name
        try:
            validate_repo_id(name)
        except ValueError:
            raise InputError(
                f"--hub_model_id must be NAME or OWNER/NAME, in letters, digits, '-', '_' and '.', got {name!r}."
            ) from None
        token = options.get("hub_token") or get_token()
        if not token:
            raise InputError("--push_to_hub needs a token. Run `hf auth login`, set HF_TOKEN or pass --hub_token.")
        cap_hub_timeout()
        self._api = HfApi(token=token)
        self._is_private = options.get("hub_private_repo") is not False
        with _translate_errors(f"--push_to_hub: cannot write to {name}", "Check the token and --hub_model_id."):
            self._repo_id = self._api.create_repo(name, private=self._is_private, exist_ok=True).repo_id
            self._api.auth_check(self._repo_id, write=True)  # `exist_ok` accepts a repository that is read-only
            self._check_repository()

    def upload_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Upload the shareable files in one commit.

        Raises:
            InputError: If the upload fails. The local checkpoint is unaffected.
        """
        from huggingface_hub import CommitOperationAdd

        files = read_shareable_files(checkpoint)
        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        fix = (
            f"The checkpoint is saved in {checkpoint.folder}. To retry, run: "
            f"hf upload {self._repo_id} {checkpoint.folder} . {' '.join(f'--include {name}' for name in files)}"
        )
        with _translate_errors(f"the upload to {self._repo_id} failed", fix):
            self._check_repository()  # it may have changed during training
            self._api.create_commit(self._repo_id, operations, commit_message="Upload a decision model")
        logger.info("Uploaded %d files to %s.", len(files), self._repo_id)
        if checkpoint.base.revision is None:
            logger.warning("The base model is a local directory and was not uploaded. Others must pass --base_model.")

    def _check_repository(self) -> None:
        """`create_repo` does not change the visibility of a repository that exists."""
        info = self._api.model_info(self._repo_id, timeout=_TIMEOUT_SECONDS)
        if self._is_private and not info.private:
            raise InputError(
                f"{self._repo_id} is public. Pass --hub_private_repo False to publish there, "
                "or pass another --hub_model_id."
            )
        names = {file.rfilename for file in info.siblings or ()}
        if MANIFEST not in names and (foreign := names & {*DATA_FILES, MODEL_CARD}):
            raise InputError(
                f"{self._repo_id} holds no checkpoint, and its {min(foreign)} would be replaced. "
                "Pass another --hub_model_id."
            )


@contextmanager
def _translate_errors(problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the client, its HTTP library and its storage backend share no base class
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{problem} ({cause}). {fix}") from None
