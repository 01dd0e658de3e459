"""A training run: select the backbone, fit the model, calibrate it and save it."""

import gc
import json
import logging
import tempfile
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from finetune.calibration.calibrator import CalibrationData, Calibrator
from finetune.calibration.model_card import format_model_card
from finetune.calibration.out_of_scope import add_classes
from finetune.checkpoint.base_model import BaseModelReference
from finetune.checkpoint.format import (
    MODEL_CARD,
    SEEN_ROWS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    WEIGHTS,
    Architecture,
    Checkpoint,
)
from finetune.checkpoint.seen_rows import serialize_seen_rows
from finetune.model.decision_model import load_model_config
from finetune.model.weights import collect_stored_weights
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row
from finetune.stats.thresholds import Calibration, list_uncertified_guarantees
from finetune.training import arguments
from finetune.training.backbone import Backbone
from finetune.training.base_selection import BaseSelector
from finetune.training.config import TrainConfig
from finetune.training.fitting import FitResult, ModelFitter
from finetune.training.output import check_output_directory, list_steps, remove_steps
from finetune.utils.atomic_io import lock_directory

logger = logging.getLogger(__name__)

_PRIVATE_OPTIONS = ("dataset_path", "output_dir", "model_name_or_path", "protocol", "init_from", "trainer")


class TrainingPipeline:
    def __init__(
        self,
        config: TrainConfig,
        rows: list[Row],
        protocol: Protocol,
        resume_directory: Path | None,
        previous: Checkpoint | None = None,
    ) -> None:
        """`previous` is the checkpoint of `--init_from`."""
        self._config = config
        self._previous = previous
        self._directory = Path(config.output_dir)
        self._user_arguments = arguments.validate_user_arguments(config)
        self._arguments = arguments.build_arguments(config, self._user_arguments | {"eval_strategy": "no"})

        def open_backbone(name: str) -> Backbone:
            base = BaseModelReference.resolve_name(name, config.model_revision, config.bits, load_model_config)
            return Backbone(base, config, self._arguments, rows, protocol)

        if previous:
            base = previous.base
            if config.model_name_or_path != "auto":  # its base model has moved
                base = replace(
                    base, name_or_path=str(base.get_directory(config.model_name_or_path).resolve()), revision=None
                )
            backbone = Backbone(base, config, self._arguments, rows, protocol, previous)
        elif config.model_name_or_path == "auto":
            backbone = BaseSelector(config, rows, protocol, open_backbone).select_backbone()
        else:
            backbone = open_backbone(config.model_name_or_path)
        self._base = backbone.base
        self._data = backbone.data
        self._record: dict[str, Any] = {
            "data_digest": self._data.compute_digest(),
            "resume_options": arguments.collect_resume_options(config),
            "out_of_scope": config.out_of_scope,
            "rows": self._count_rows(self._data.splits.train, self._data.splits.held_out),
        }
        if resume_directory:
            arguments.check_resumable(Checkpoint.load(resume_directory), self._base, self._record)
        self._fitter: ModelFitter | None = ModelFitter(
            config, backbone, self._arguments, self._user_arguments, self._record, resume_directory
        )

    def run_training(self) -> Checkpoint | None:
        """Under torchrun, only the first process saves and returns a checkpoint."""
        config = self._config
        with lock_directory(self._directory) if self._arguments.should_save else nullcontext():
            if self._arguments.should_save:  # again under the lock: another run may have finished since the first check
                resume = config.trainer.get("resume_from_checkpoint")
                check_output_directory(self._directory, config.overwrite_output_dir, resume)
            result, draft, files = self._fit_model()
            gc.collect()  # the Trainer's reference cycles hold the model, and calibration loads another
            torch.cuda.empty_cache()
            if not self._arguments.should_save:
                return None
            with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._directory) as staging:
                checkpoint, calibration_files = self._calibrate_checkpoint(draft.save(files, Path(staging)), result)
            options = {item.name: getattr(config, item.name) for item in fields(config)}
            self._record["config"] = {name: value for name, value in options.items() if name not in _PRIVATE_OPTIONS}
            checkpoint = replace(checkpoint, training=self._record)
            files |= calibration_files | {MODEL_CARD: format_model_card(checkpoint).encode()}
            checkpoint = checkpoint.save(files, self._directory)
            if not arguments.requests_saved_steps(self._user_arguments):
                remove_steps(list_steps(self._directory))
            return checkpoint

    def _count_rows(self, train: Any, validation: Any) -> dict[str, int]:
        return {"train": len(train), "held_out": len(validation), "certifying": len(self._data.splits.certifying)}

    def _fit_model(self) -> tuple[FitResult, Checkpoint, dict[str, bytes]]:
        fitter = self._fitter
        assert fitter
        self._fitter = None  # so that the model is freed on return

        def save_step(directory: Path) -> None:
            checkpoint, files = self._build_uncalibrated_checkpoint(fitter, self._data.splits.train)
            checkpoint.save(files, directory)

        result = fitter.continue_from(self._previous) if self._previous else fitter.fit_model(save_step)
        return result, *self._build_uncalibrated_checkpoint(fitter, result.train.tolist())

    def _build_uncalibrated_checkpoint(
        self, fitter: ModelFitter, trained_indices: list[int]
    ) -> tuple[Checkpoint, dict[str, bytes]]:
        config = self._config
        data = self._data
        prompt_format = data.renderer.format
        if self._previous:
            architecture = self._previous.architecture
        else:
            layer = fitter.model.decision_layer
            rank = config.lora_rank
            architecture = Architecture(
                fitter.method, fitter.head_kind, layer, rank, config.lora_alpha, data.reply_labels
            )
        calibration = Calibration(guarantees=list_uncertified_guarantees(data.protocol, config.min_precision))
        checkpoint = Checkpoint(
            self._base, data.protocol, prompt_format, architecture, data.inputs, calibration, training=self._record
        )
        eos_token = "".join(data.renderer.decode([prompt_format.eos])).strip()
        trained_rows = [data.rows[index] for index in trained_indices]
        held_out_rows = [data.rows[index] for index in data.splits.held_out]
        return checkpoint, {
            WEIGHTS: save(collect_stored_weights(fitter.model, prompt_format)),
            TOKENIZER: data.tokenizer_json.encode(),
            TOKENIZER_CONFIG: json.dumps({"tokenizer_class": "TokenizersBackend", "eos_token": eos_token}).encode(),
            SEEN_ROWS: serialize_seen_rows(trained_rows, held_out_rows, self._previous),
        }

    def _calibrate_checkpoint(self, draft: Checkpoint, result: FitResult) -> tuple[Checkpoint, dict[str, bytes]]:
        config = self._config
        data = self._data
        prompts = [example.prompt for example in data.examples]
        calibration_data = CalibrationData(
            prompts, data.table, data.groups, result.train, result.folds, result.certifying, data.outlier_prompts
        )
        calibrator = Calibrator(draft, calibration_data, str(self._arguments.device))
        if result.frozen_outputs:
            calibrator.set_cross_validation(*result.frozen_outputs)
        validation = calibration_data.validation
        self._record |= {"rows": self._count_rows(result.train, validation), "fold_count": len(result.folds)}
        calibrator.scorer.tfidf = result.previous_tfidf
        if len(validation):
            self._record_accuracies(calibrator, result, validation)
        if config.out_of_scope and result.previous_detector:
            features = calibrator.get_features(result.train)
            calibrator.scorer.detector = add_classes(
                result.previous_detector, features, data.table.assign_strata()[result.train]
            )
        elif config.out_of_scope and not result.lacks_previous_rows:
            calibrator.fit_detector()
        if config.out_of_scope and not calibrator.scorer.detector:
            logger.warning("There are too few rows to detect out-of-scope input. `finetune calibrate` adds that.")
        return calibrator.finish_calibration(config.min_precision, measure_all_precisions=False)

    def _record_accuracies(self, calibrator: Calibrator, result: FitResult, validation: np.ndarray) -> None:
        """Fit the TF-IDF ensemble, and record the validation accuracy beside the baselines'."""
        table = self._data.table
        head_accuracy = table.compute_accuracy(calibrator.get_validation_logits(), validation)
        if self._config.word_scores and self._config.head != "token" and not self._previous:
            calibrator.fit_tfidf_ensemble()
            self._record["accuracy_without_words"] = head_accuracy if calibrator.scorer.tfidf else None
        accuracy = table.compute_accuracy(calibrator.get_validation_logits(), validation)
        majority_logits = np.tile(table.compute_majority_logits(result.train), (len(validation), 1))
        self._record["held_out"] = {
            "model": accuracy,
            "majority": table.compute_accuracy(majority_logits, validation),
            "tfidf": table.compute_accuracy(calibrator.cross_validate_tfidf(shareable=False), validation),
        }
        if result.previous_accuracy is not None:
            comparison = {"rows": len(validation), "accuracy": accuracy, "previous_accuracy": result.previous_accuracy}
            self._record["previous_checkpoint"] = comparison
