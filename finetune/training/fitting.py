"""Fitting a backbone's head and, unless it stays frozen, its layers."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor
from transformers import TrainingArguments

from finetune.checkpoint.format import Checkpoint
from finetune.checkpoint.seen_rows import find_seen_rows
from finetune.inference.scorer import load_detector, load_tfidf
from finetune.model.cuda_training import enable_cuda_training
from finetune.model.lora import add_lora, patch_fused_cpu_modules
from finetune.schema.row import Row
from finetune.stats.calibration import compute_total_losses, exceeds_standard_error
from finetune.stats.folds import split_folds
from finetune.stats.out_of_scope import OutOfScopeDetector
from finetune.stats.targets import TargetTable
from finetune.stats.tfidf import TfidfClassifier
from finetune.training import arguments, warm_start
from finetune.training.backbone import Backbone
from finetune.training.config import TrainConfig
from finetune.training.hyperparameters import FEW_ROWS, Hyperparameters, TaskProfile, select_hyperparameters
from finetune.training.linear_head import LinearProblem
from finetune.training.output import list_steps, remove_steps
from finetune.training.sampler import TokenDropoutDataset
from finetune.training.trainer import DecisionTrainer

logger = logging.getLogger(__name__)

_MAX_INITIALIZATION_ROWS = 2000


@dataclass
class FitResult:
    """What calibration needs to know about a fit. Arrays are row indices."""

    train: np.ndarray
    folds: list[np.ndarray]
    certifying: np.ndarray
    frozen_outputs: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    """The arguments of `Calibrator.set_cross_validation`, if the layers were not tuned."""
    previous_tfidf: TfidfClassifier | None = None
    previous_detector: OutOfScopeDetector | None = None
    previous_accuracy: float | None = None
    lacks_previous_rows: bool = False


class ModelFitter:
    def __init__(
        self,
        config: TrainConfig,
        backbone: Backbone,
        base_arguments: TrainingArguments,
        user_arguments: dict[str, Any],
        record: dict[str, Any],
        resume_directory: Path | None,
    ) -> None:
        """The fit's curves and settings are added to `record`."""
        self._config = config
        self._backbone = backbone
        self._data = backbone.data
        self._arguments = base_arguments
        self._user_arguments = user_arguments
        self._record = record
        self._resume_directory = resume_directory
        self.model = backbone.model
        self.head_kind = backbone.head_kind
        self.method = "head"
        splits = self._data.splits
        self._train, self._held_out, self._certifying = (
            np.array(indices, dtype=int) for indices in (splits.train, splits.held_out, splits.certifying)
        )
        self._protocol_rows = np.array(self._data.protocol_indices, dtype=int)

    def fit_model(self, save_step: Callable[[Path], None]) -> FitResult:
        data = self._data
        model = self.model
        selection, model.head = self._backbone.probe_result
        if self._arguments.world_size > 1:  # rounding could lead two processes to different choices
            selection, head = broadcast_object_list([selection, model.head.cpu()])
            model.head = head.to(model.device)
        model.decision_layer = selection.layer
        layer_count = self._backbone.layer_count
        self._record |= {"accuracy_by_layer": selection.accuracy_by_layer, "model_layers": layer_count}
        if not data.reply_labels:
            model.drop_layers_above_decision()
            if any(row.reply for row in data.rows) and self._config.reply_weight:
                logger.warning(
                    "The rows' replies are not learned: that needs a decoder, and a --method other than head."
                )
        if not selection.is_lexical and len(self._train):
            self._protocol_rows = self._protocol_rows[:0]
        task = TaskProfile(
            row_count=len(self._train) + len(self._protocol_rows),
            label_count=data.protocol.logit_count,
            is_lexical=selection.is_lexical,
            is_single_choice=len(data.protocol.questions) == 1 and not data.protocol.first_question.is_multilabel,
            is_structured=data.inputs.trained_on_objects,
            has_replies=bool(data.reply_labels),
            is_encoder=model.is_encoder,
            is_truncated_encoder=model.is_encoder and selection.layer < layer_count,
            hidden_size=model.hidden_size,
            feature_count=model.head.classifier.in_features,
        )
        hyperparameters = select_hyperparameters(self._config, task)
        self.method = hyperparameters.method if len(self._train) else "head"
        logger.info("Deciding at layer %d of %d, with method %s.", selection.layer, layer_count, self.method)
        if self.method == "head":
            return self._fit_frozen()
        if model.is_encoder:
            return self._tune_encoder(hyperparameters, save_step)
        return self._tune_layers(hyperparameters, save_step)[0]

    def _extract_features(self, indices: np.ndarray) -> Tensor:
        layer = self.model.decision_layer
        return self._backbone.extractor.extract_features(indices.tolist(), {layer: self.model.head})[layer]

    def _select_folds(self, candidates: np.ndarray) -> list[np.ndarray]:
        """Cross-validate few rows, so that none is lost to training and all of them calibrate."""
        if self._config.held_out_share is None and len(candidates) <= FEW_ROWS:
            strata = self._data.table.assign_strata()[candidates]
            return [
                candidates[fold] for fold in split_folds(strata, self._data.groups[candidates], self._arguments.seed)
            ]
        held_out = np.intersect1d(self._held_out, candidates)
        return [held_out] if len(held_out) else []

    def _fit_frozen(self) -> FitResult:
        user_rows = np.union1d(self._train, self._held_out)
        train = user_rows if self._config.held_out_share is None else self._train
        folds = self._select_folds(user_rows)
        indices = np.union1d(user_rows, self._protocol_rows)
        features = self._extract_features(indices)
        problem = LinearProblem(self.model.head, features, self._data.table, indices)
        fold_logits = problem.fit_head(np.union1d(train, self._protocol_rows), folds)
        return FitResult(train, folds, self._certifying, (indices, self._apply_head(features), fold_logits))

    @torch.no_grad()
    def _apply_head(self, features: Tensor) -> np.ndarray:
        return self.model.head(features).cpu().numpy()

    def _tune_encoder(self, hyperparameters: Hyperparameters, save_step: Callable[[Path], None]) -> FitResult:
        """Tune from a fitted head, since a random one would distort the pretrained features at first."""
        head = self.model.head
        sample = np.random.default_rng(self._arguments.seed).permutation(self._train)[:_MAX_INITIALIZATION_ROWS]
        sample = np.union1d(sample, self._protocol_rows)
        LinearProblem(head, self._extract_features(sample), self._data.table, sample).fit_head(sample, [])
        if (
            not hyperparameters.may_stay_frozen
            or len(self._train) > _MAX_INITIALIZATION_ROWS
            or not len(self._held_out)
        ):
            return self._tune_layers(hyperparameters, save_step)[0]
        frozen_logits = self._apply_head(self._extract_features(self._held_out))[:, : self._data.protocol.logit_count]
        frozen_losses = compute_total_losses(frozen_logits, self._data.table, self._held_out)
        result, tuned_losses = self._tune_layers(hyperparameters, save_step, keep_features=True)
        if exceeds_standard_error(frozen_losses - tuned_losses):
            return result
        logger.info("Tuning did not clearly beat the frozen encoder, so that is kept, and fitted to all the rows.")
        self.method = "head"
        self.model.lm.requires_grad_(False)  # so that no tuned weight is stored; the cached features are from before
        for parameter in head.classifier.parameters():
            torch.nn.init.zeros_(parameter)
        return self._fit_frozen()

    def _tune_layers(
        self, hyperparameters: Hyperparameters, save_step: Callable[[Path], None], keep_features: bool = False
    ) -> tuple[FitResult, np.ndarray]:
        """Return the result, and the kept weights' loss on each held-out row."""
        config = self._config
        model = self.model
        if not keep_features:
            self._backbone.extractor.clear_cache()
        # Embeddings stay frozen under every method, including those of the decision token and the labels.
        if self.method == "full":
            model.lm.float()
            model.layers.requires_grad_(True)
        else:
            add_lora(model.lm, model.layers, config.lora_rank, config.lora_alpha)
            if model.device.type == "cpu":
                patch_fused_cpu_modules(model.layers)
        train = [self._data.examples[index] for index in np.concatenate([self._train, self._protocol_rows])]
        held_out = [self._data.examples[index] for index in self._held_out]
        values = arguments.resolve_trainer_arguments(
            hyperparameters, self._user_arguments, model, train, self._arguments.world_size, bool(held_out)
        )
        self._record["arguments"] = arguments.select_shareable_arguments(values)
        dtype = self._backbone.dtype
        values |= {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16 and self.method == "full"}
        trainer_arguments = arguments.build_arguments(config, values)
        if model.device.type == "cuda":
            row_count = trainer_arguments.num_train_epochs * len(train)
            step_count = trainer_arguments.max_steps
            step_count = step_count if step_count > 0 else int(row_count / trainer_arguments.train_batch_size)
            enable_cuda_training(model, train, step_count, dtype if values["fp16"] or values["bf16"] else None)
        trainer = DecisionTrainer(
            model,
            trainer_arguments,
            TokenDropoutDataset(train, hyperparameters.token_dropout),
            held_out,
            table=self._data.table,
            hyperparameters=hyperparameters,
            reply_weight=config.reply_weight,
            token_budget=arguments.compute_token_budget(model),
            save_total_limit=arguments.get_save_total_limit(self._user_arguments),
            stops_early=not {"num_train_epochs", "max_steps"} & self._user_arguments.keys(),
            save_checkpoint=save_step,
        )
        if config.overwrite_output_dir and not self._resume_directory and self._arguments.should_save:
            remove_steps(list_steps(Path(config.output_dir)))
        start_time = time.perf_counter()
        trainer.train(resume_from_checkpoint=str(self._resume_directory) if self._resume_directory else None)
        self._record["seconds"] = time.perf_counter() - start_time
        trainer.select_weights(restore_best=self._user_arguments.get("load_best_model_at_end", True))
        self._record |= {"curve": trainer.get_curve(), "best_step": trainer.best_step}
        losses = trainer.compute_validation_losses()[0] if keep_features else np.zeros(0)
        return FitResult(self._train, [self._held_out] if held_out else [], self._certifying), losses

    def continue_from(self, previous: Checkpoint) -> FitResult:
        """Refit the head of `previous`. Only rows that it was not trained on validate or certify."""
        data = self._data
        if (detector := load_detector(previous)) is None:
            warm_start.check_labels_have_rows(data.table, len(data.rows) - len(self._protocol_rows), previous)
        warm_start.restore_previous_model(self.model, previous, data.protocol)
        self._record |= {key: previous.training[key] for key in ("accuracy_by_layer", "model_layers")}
        is_seen = find_seen_rows(data.rows, previous, ["trained"])
        if is_seen is None:
            logger.warning("%s was trained with another key, so all the rows are taken to be new.", previous.folder)
            is_seen = np.zeros(len(data.rows), dtype=bool)
        certifying = self._certifying[~is_seen[self._certifying]]
        train = np.setdiff1d(np.arange(len(data.rows) - len(self._protocol_rows)), certifying)
        folds = self._select_folds(train[~is_seen[train]])
        indices = np.arange(len(data.rows))
        features = self._extract_features(indices)
        tfidf = load_tfidf(previous)
        tfidf = tfidf and warm_start.extend_tfidf(tfidf, previous.protocol, data.protocol)
        offsets = np.zeros((len(indices), data.protocol.logit_count), dtype=np.float32)
        if tfidf:
            offsets = tfidf([example.prompt for example in data.examples])
        old_columns = warm_start.map_previous_columns(previous.protocol, data.protocol)
        previous_logits = np.full_like(offsets, -np.inf)
        previous_logits[:, old_columns] = self._apply_head(features)[:, old_columns] + offsets[:, old_columns]
        replay_rows: list[Row] = []
        replay_features = features[:0]
        if detector and is_seen.sum() < previous.training["rows"]["train"] / 2:
            replay_rows, replay_features = warm_start.synthesize_replay(
                self.model.head, features, detector, previous.protocol, data.protocol
            )
        all_indices = np.arange(len(indices) + len(replay_rows))
        problem = LinearProblem(
            self.model.head,
            torch.cat([features, replay_features]),
            TargetTable(data.rows + replay_rows, data.protocol),
            all_indices,
            torch.from_numpy(np.pad(offsets, ((0, len(replay_rows)), (0, 0)))).to(features.device),
            self.model.head.detector_columns if replay_rows else slice(None),
        )
        fold_logits = problem.fit_head(np.setdiff1d(all_indices, certifying), folds)
        validation = np.concatenate([train[:0], *folds])
        return FitResult(
            train,
            folds,
            certifying,
            frozen_outputs=(indices, self._apply_head(features), fold_logits),
            previous_tfidf=tfidf,
            previous_detector=detector,
            previous_accuracy=data.table.compute_accuracy(previous_logits[validation], validation),
            lacks_previous_rows=bool(replay_rows),
        )
