"""The private `Trainer` methods that training overrides. They are apart from `model.transformers_internals` because
importing `Trainer` is slow."""

from pathlib import Path
from typing import Any

from torch.utils.data import Sampler
from transformers import Trainer

_OVERRIDDEN_METHODS = ("_get_train_sampler", "_save_checkpoint", "_save", "_load_from_checkpoint")


class HookedTrainer(Trainer):
    """A `Trainer` whose sampling, saving and loading go through public methods for a subclass to implement."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if missing := [name for name in _OVERRIDDEN_METHODS if not hasattr(Trainer, name)]:
            raise RuntimeError(f"this release of transformers has no Trainer.{missing[0]}. Upgrade decision-tokens.")
        super().__init__(*arguments, **options)

    def create_sampler(self) -> Sampler[Any]:
        raise NotImplementedError

    def save_weights(self, directory: Path) -> None:
        raise NotImplementedError

    def load_weights(self, directory: Path) -> None:
        raise NotImplementedError

    def save_step(self) -> None:
        """Save the weights, the optimizer and the Trainer's state to `checkpoint-STEP`."""
        super()._save_checkpoint(self.model_wrapped, trial=None)

    def _get_train_sampler(self, train_dataset: Any = None) -> Sampler[Any]:
        return self.create_sampler()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.save_step()

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self.args.should_save:
            self.save_weights(Path(str(output_dir)))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.load_weights(Path(resume_from_checkpoint))
