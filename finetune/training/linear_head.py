"""Fitting a head's classifier to frozen features, by L2-regularized logistic regression."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from finetune.model.heads import Head
from finetune.model.threads import limit_threads_to_idle_cores
from finetune.stats.calibration import compute_total_losses
from finetune.stats.targets import TargetTable
from finetune.training.losses import LabelLoss

_INVERSE_PENALTY = 20  # scikit-learn's C, for feature vectors of unit length
_PENALTY_FACTORS = (4, 1, 1 / 4, 1 / 16, 1 / 64)
_MIN_ROWS_TO_SELECT_PENALTY = 50
_ITERATIONS = 25


class LinearProblem:
    """Rows' features for one head. The penalty pulls the classifier towards the head's weights at construction."""

    def __init__(
        self,
        head: Head,
        features: Tensor,
        table: TargetTable,
        indices: np.ndarray,
        offsets: Tensor | None = None,
        trainable_columns: slice = slice(None),
    ) -> None:
        """`indices` are the sorted rows of `table` that `features` describe. `offsets` are added to their logits.

        Only the bias and the weights of the features in `trainable_columns` change.
        """
        self._head = head
        self._table = table
        self._indices = indices
        self._offsets = features.new_zeros(len(indices), 1) if offsets is None else offsets
        inputs, bias_scale = head.build_design_matrix(features)
        # A large bias column keeps L-BFGS well conditioned, and the bias almost free of the penalty.
        self._bias_gain = math.sqrt(inputs.shape[1])
        self._inputs = torch.cat([inputs, bias_scale * self._bias_gain], dim=1).detach()
        self._gradient_mask = torch.zeros_like(self._inputs[0])
        self._gradient_mask[trainable_columns] = self._gradient_mask[-1] = 1
        classifier = head.classifier
        self._prior = torch.cat([classifier.weight, classifier.bias[:, None] / self._bias_gain], dim=1).detach()

    def fit_head(self, train: np.ndarray, folds: Sequence[np.ndarray]) -> np.ndarray:
        """Select the penalty on `folds`, fit the head to `train`, and return the folds' out-of-fold logits."""
        validation = np.concatenate([train[:0], *folds])
        factors = _PENALTY_FACTORS if len(validation) >= _MIN_ROWS_TO_SELECT_PENALTY else (1,)
        weights = [self._prior] * len(folds)
        best_loss = math.inf
        best = 1.0, self._prior, np.zeros((0, len(self._prior)), dtype=np.float32)
        for factor in factors if folds else ():
            weights = [
                self._minimize_loss(np.setdiff1d(train, fold), factor, start)
                for fold, start in zip(folds, weights, strict=True)
            ]
            logits = torch.cat(list(map(self._compute_logits, folds, weights, strict=True))).cpu().numpy()
            loss = compute_total_losses(logits, self._table, validation).mean()
            if loss >= best_loss:
                break
            best_loss = loss
            best = factor, weights[0], logits
        factor, start, logits = best
        final = self._minimize_loss(train, factor, start)
        with torch.no_grad():
            self._head.classifier.weight.copy_(final[:, :-1])
            self._head.classifier.bias.copy_(final[:, -1] * self._bias_gain)
        return logits

    def _compute_logits(self, rows: np.ndarray, weights: Tensor) -> Tensor:
        positions = self._indices.searchsorted(rows)
        return self._inputs[positions] @ weights.T + self._offsets[positions]

    @limit_threads_to_idle_cores()
    def _minimize_loss(self, rows: np.ndarray, penalty_factor: float, start: Tensor) -> Tensor:
        positions = self._indices.searchsorted(rows)
        inputs = self._inputs[positions]
        offsets = self._offsets[positions]
        label_loss = LabelLoss(self._table, rows, inputs.device)
        penalty = penalty_factor * inputs.shape[1] / (2 * _INVERSE_PENALTY)
        weights = start.clone().requires_grad_()
        weights.register_hook(self._gradient_mask.mul)
        optimizer = torch.optim.LBFGS([weights], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

        def compute_objective() -> Tensor:
            optimizer.zero_grad()
            loss = label_loss(inputs @ weights.T + offsets) + penalty * (weights - self._prior).square().sum()
            loss = loss / max(len(rows), 1)
            loss.backward()
            return loss

        optimizer.step(compute_objective)
        return weights.detach()
