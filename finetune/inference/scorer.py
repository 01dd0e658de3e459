"""An engine's outputs, with a checkpoint's TF-IDF logits and out-of-scope detector applied."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file

from finetune.checkpoint.format import DETECTOR_WEIGHTS, TFIDF_WEIGHTS, Checkpoint
from finetune.inference.engines.base import Engine, PrecisionConfig, PrefillState
from finetune.stats.out_of_scope import OutOfScopeDetector
from finetune.stats.tfidf import TfidfClassifier
from finetune.stats.thresholds import LOWEST, ModelScores
from finetune.text.tokenization import Prompt


@dataclass
class Scorer:
    engine: Engine
    logit_count: int
    tfidf: TfidfClassifier | None = None
    detector: OutOfScopeDetector | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, engine: Engine) -> Scorer:
        return cls(engine, checkpoint.protocol.logit_count, load_tfidf(checkpoint), load_detector(checkpoint))

    def compute_scores(
        self, prompts: Sequence[Prompt], precision: PrecisionConfig, states: Sequence[PrefillState] = ()
    ) -> ModelScores:
        """`states` has an empty entry for each prompt if replies may follow."""
        if not prompts:
            return ModelScores(np.zeros((0, self.logit_count), dtype=np.float32), np.zeros(0))
        return self.convert_outputs(prompts, self.engine.compute_head_logits(prompts, precision, states))

    def convert_outputs(self, prompts: Sequence[Prompt], head_outputs: np.ndarray) -> ModelScores:
        logits = head_outputs[:, : self.logit_count]
        logits = logits + self.tfidf(prompts) if self.tfidf else logits.copy()
        if self.detector is None:
            return ModelScores(logits, np.full(len(prompts), LOWEST))
        return ModelScores(logits, self.detector.compute_scores(head_outputs[:, self.logit_count :]))


def load_tfidf(checkpoint: Checkpoint) -> TfidfClassifier | None:
    if TFIDF_WEIGHTS not in checkpoint.files:
        return None
    return TfidfClassifier.from_tensors(load_file(checkpoint.get_file_path(TFIDF_WEIGHTS)))


def load_detector(checkpoint: Checkpoint) -> OutOfScopeDetector | None:
    if DETECTOR_WEIGHTS not in checkpoint.files:
        return None
    return OutOfScopeDetector.from_tensors(load_file(checkpoint.get_file_path(DETECTOR_WEIGHTS)))
