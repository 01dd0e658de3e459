"""transformers' Trainer with the joint loss, a memory bound, and selection of the weights to keep."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments

from finetune.errors import InputError
from finetune.model.decision_model import DecisionModel
from finetune.model.device import disable_cudnn_attention
from finetune.model.packing import Example, split_by_tokens
from finetune.model.threads import limit_threads_to_idle_cores
from finetune.stats.calibration import compute_total_losses, exceeds_standard_error
from finetune.stats.targets import TargetTable
from finetune.training.hooked_trainer import HookedTrainer
from finetune.training.hyperparameters import Hyperparameters
from finetune.training.losses import LabelLoss
from finetune.training.output import RESUME_WEIGHTS, STEP_MARKER, is_own_step, list_steps, remove_steps
from finetune.training.sampler import SharedPrefixSampler, TokenDropoutDataset

logger = logging.getLogger(__name__)

_COSINE_SCALE = 10
_MAX_WORSE_EVALUATIONS = 2
_CURVE_KEYS = ("step", "loss", "eval_loss", "eval_accuracy", "eval_objective")


class DecisionTrainer(HookedTrainer):
    loss_is_scaled_for_ga = False  # the loss is a plain mean, which the Trainer must divide under accumulation

    def __init__(
        self,
        model: DecisionModel,
        args: TrainingArguments,
        train: TokenDropoutDataset,
        held_out: list[Example],
        *,
        table: TargetTable,
        hyperparameters: Hyperparameters,
        reply_weight: float,
        token_budget: int,
        save_total_limit: int | None,
        stops_early: bool,
        save_checkpoint: Callable[[Path], object],
    ) -> None:
        model.activation_checkpointing_enable = model.lm.activation_checkpointing_enable
        super().__init__(model, args, _collate_examples, train, held_out or None, callbacks=[_ProgressBar()])
        self.remove_callback(ProgressCallback)  # both print to stdout
        self.remove_callback(PrinterCallback)
        self._network = model
        self._train_examples = train.examples
        self._held_out = held_out
        self._table = table
        self._hyperparameters = hyperparameters
        self._token_budget = token_budget
        self._save_total_limit = save_total_limit
        self._stops_early = stops_early
        self._write_checkpoint = save_checkpoint
        # Divide by a constant, not by the batch's own count, so that any division of a step gives the same gradient.
        reply_lengths = [len(example.reply) - 2 for example in train.examples if len(example.reply) > 2]
        self._reply_scale = reply_weight * len(reply_lengths) / sum(reply_lengths) if reply_lengths else 0.0
        self._trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._best_weights: dict[str, Tensor] = {}
        self._lowest_losses: np.ndarray | None = None
        self.best_step = 0

    def create_sampler(self) -> SharedPrefixSampler:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return SharedPrefixSampler(self._train_examples, self.get_total_train_batch_size(self.args), seed)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            optimizer_class, options = self.get_optimizer_cls_and_kwargs(self.args)
            head = [weight for name, weight in self._trainable.items() if name.startswith("head.")]
            layers = [weight for name, weight in self._trainable.items() if not name.startswith("head.")]
            shared = {"weight_decay": self.args.weight_decay}
            groups = [
                {"params": layers, **shared},
                {"params": head, "lr": self._hyperparameters.head_learning_rate, **shared},
            ]
            self.optimizer = optimizer_class(groups, **options)
        return self.optimizer

    def _split_micro_batches(self, examples: Sequence[Example]) -> list[list[Example]]:
        batches = split_by_tokens(examples, self._token_budget, self._network.packs_sequences)
        return [[examples[index] for index in batch] for batch in batches]

    @limit_threads_to_idle_cores()
    @disable_cudnn_attention()
    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Split a batch of long rows into micro-batches, so that memory does not depend on its size."""
        micro_batches = self._split_micro_batches(inputs["examples"])
        total = torch.zeros((), device=self.args.device)
        for examples in micro_batches:
            with nullcontext() if examples is micro_batches[-1] else self.accelerator.no_sync(model):
                total += super().training_step(model, {"examples": examples, "row_count": len(inputs["examples"])})
        if total.is_cpu:  # on a GPU this would synchronize with the host, so `log` checks there
            self._check_loss(total.item())
        return total

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._check_loss(logs.get("loss", 0.0) + logs.get("train_loss", 0.0))
        super().log(logs, start_time)

    def _check_loss(self, loss: float) -> None:
        if not np.isfinite(loss):
            raise InputError(
                f"the loss became {loss} (NaN or infinite) by step {self.state.global_step + 1}, and the run was "
                "stopped. Lower --learning_rate, or train without --fp16."
            )

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        loss = self._compute_objective(inputs["examples"], *model(inputs["examples"]))
        return (loss / inputs["row_count"]).to(self.args.device)

    def _compute_objective(
        self, examples: Sequence[Example], logits: Tensor, reply_losses: Tensor, features: Tensor
    ) -> Tensor:
        label_loss = LabelLoss(self._table, [example.row_index for example in examples], logits.device)
        loss = label_loss(logits, self.args.label_smoothing_factor) + self._reply_scale * reply_losses.sum()
        if self._hyperparameters.use_cosine_loss:  # the head soon fits, but cosines are bounded, so the layers go on
            loss = loss + label_loss(_COSINE_SCALE * self._network.head.compute_cosines(features))
        return loss

    @torch.no_grad()
    @limit_threads_to_idle_cores()
    @disable_cudnn_attention()
    def compute_validation_losses(self) -> tuple[np.ndarray, dict[str, float]]:
        """Return each held-out row's calibrated loss, in row order, and the metrics to log."""
        self._network.eval()
        batches = self._split_micro_batches(self._held_out)
        examples = [example for batch in batches for example in batch]
        logits, reply_losses, features = map(torch.cat, zip(*map(self._network, batches), strict=True))
        objective = float(self._compute_objective(examples, logits, reply_losses, features)) / len(examples)
        self._check_loss(objective)
        indices = np.array([example.row_index for example in examples])
        losses = compute_total_losses(logits.cpu().numpy(), self._table, indices)
        losses += self._reply_scale * reply_losses.cpu().numpy()
        accuracy = self._table.compute_accuracy(logits.cpu().numpy(), indices)
        metrics = {"eval_loss": float(losses.mean()), "eval_accuracy": accuracy, "eval_objective": objective}
        return losses[indices.argsort()], metrics

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """Score the held-out rows, and keep these weights unless earlier ones were clearly better."""
        losses, metrics = self.compute_validation_losses()
        if self._lowest_losses is None or losses.mean() < self._lowest_losses.mean():
            self._lowest_losses = losses
        # On few rows the lowest loss is mostly noise, so later weights win within a standard error of it.
        if not exceeds_standard_error(losses - self._lowest_losses):
            self._best_weights = {name: value.detach().to("cpu", copy=True) for name, value in self._trainable.items()}
            self.best_step = self.state.global_step
        self.log(metrics)
        worse_count = sum(step > self.best_step for step in self._list_evaluated_steps())
        if self._stops_early and worse_count >= _MAX_WORSE_EVALUATIONS and self.args.world_size == 1:
            self.control.should_training_stop = True
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _list_evaluated_steps(self) -> list[float]:
        return [entry["step"] for entry in self.state.log_history if "eval_loss" in entry]

    def select_weights(self, restore_best: bool) -> None:
        if self._held_out and self.state.global_step not in self._list_evaluated_steps():
            self.evaluate()
        if restore_best:
            self._network.load_state_dict(self._best_weights, strict=False)
        else:
            self.best_step = self.state.global_step

    def get_curve(self) -> list[dict[str, float]]:
        """`eval_objective` is the training loss on the held-out rows, and `eval_loss` the calibrated one."""
        entries = ({key: entry[key] for key in _CURVE_KEYS if key in entry} for entry in self.state.log_history)
        return [entry for entry in entries if len(entry) > 1]

    def save_step(self) -> None:
        output_directory = Path(str(self.args.output_dir))
        step_directory = output_directory / f"checkpoint-{self.state.global_step}"
        is_foreign = step_directory.exists() and not is_own_step(step_directory) and any(step_directory.iterdir())
        self.accelerator.wait_for_everyone()  # every process must look before any of them writes
        if is_foreign:
            logger.warning("%s is not from this run, so this step is not saved.", step_directory)
            return
        try:
            step_directory.mkdir(parents=True, exist_ok=True)
            (step_directory / STEP_MARKER).touch()
            super().save_step()
            if self._save_total_limit and self.args.should_save:
                steps = list_steps(output_directory)
                remove_steps(steps[: steps.index(step_directory) + 1][: -self._save_total_limit])
        except (OSError, RuntimeError, SafetensorError) as error:  # each library has its own for a failed write
            raise InputError(
                f"{output_directory}: the run could not be saved ({str(error).splitlines()[0]}). If the disk is "
                "full, free some space and add --resume_from_checkpoint True."
            ) from None

    def save_weights(self, directory: Path) -> None:
        """Write a checkpoint that can decide, and beside it the exact weights to resume from."""
        self._write_checkpoint(directory)
        tensors = {name: weight.detach().contiguous() for name, weight in self._trainable.items()}
        tensors |= {f"best/{name}": weight for name, weight in self._best_weights.items()}
        tensors |= dict(self._network.head.named_buffers("head"))
        losses = None if self._lowest_losses is None else self._lowest_losses.tolist()
        save_file(tensors, directory / RESUME_WEIGHTS, {"best": json.dumps([self.best_step, losses])})

    def load_weights(self, directory: Path) -> None:
        tensors = load_file(directory / RESUME_WEIGHTS)
        best_names = [name for name in tensors if name.startswith("best/")]
        self._best_weights = {name.removeprefix("best/"): tensors.pop(name).clone() for name in best_names}
        self._network.load_state_dict(tensors, strict=False)
        with safe_open(directory / RESUME_WEIGHTS, "pt") as file:
            self.best_step, losses = json.loads(file.metadata()["best"])
        self._lowest_losses = None if losses is None else np.array(losses)


def _collate_examples(examples: list[Example]) -> dict[str, Any]:
    return {"examples": examples}


class _ProgressBar(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_hidden = args.disable_tqdm or not state.is_world_process_zero
        self._bar = tqdm(
            desc="Training", total=state.max_steps, initial=state.global_step, disable=is_hidden, mininterval=1
        )
        self._postfix: dict[str, str] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._postfix |= {name: f"{logs[name]:.3f}" for name in ("loss", "eval_accuracy") if name in logs}
        self._bar.set_postfix(self._postfix, refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()
