"""The out-of-scope score, from features that the forward pass computes anyway. It needs only numpy."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

# Scores are in quarters of a standard deviation, so that quantization shifts them about as far as it shifts logits.
_SCORE_SCALE = 4


@dataclass(frozen=True)
class OutOfScopeDetector:
    """A Mahalanobis distance to the nearest class mean and, with out-of-scope examples, a linear classifier.

    Field names are tensor names. Axes: W feature width, R covariance rank, C classes, S statistics (1 or 2).
    """

    mean: np.ndarray
    """[W]"""
    scale: np.ndarray
    """[W]"""
    directions: np.ndarray
    """[W, R]. Subtracting the projection `x @ directions @ directions.T` whitens `x`."""
    class_means: np.ndarray
    """[C, W], whitened."""
    linear_weights: np.ndarray
    """[W, S - 1]"""
    thresholds: np.ndarray
    """[S]"""
    deviations: np.ndarray
    """[S]: each statistic's standard deviation on in-scope validation rows."""

    def to_tensors(self) -> dict[str, np.ndarray]:
        return {item.name: np.ascontiguousarray(getattr(self, item.name), dtype=np.float32) for item in fields(self)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> OutOfScopeDetector:
        return cls(**tensors)

    def normalize_features(self, features: np.ndarray) -> np.ndarray:
        standardized = (features - self.mean) * self.scale
        return standardized / (np.linalg.norm(standardized, axis=1, keepdims=True) + 1e-6)

    def whiten_vectors(self, vectors: np.ndarray) -> np.ndarray:
        return vectors - _multiply_matrices(_multiply_matrices(vectors, self.directions), self.directions.T)

    def compute_statistics(self, features: np.ndarray) -> np.ndarray:
        """Return [rows, S]: the distance, then the linear classifier's logit."""
        vectors = self.normalize_features(features)
        whitened = self.whiten_vectors(vectors)
        offsets = np.einsum("cw,cw->c", self.class_means, self.class_means) - 2 * _multiply_matrices(
            whitened, self.class_means.T
        )
        squared_distances = np.einsum("bw,bw->b", whitened, whitened) + offsets.min(1)
        return np.column_stack(
            [np.sqrt(np.maximum(squared_distances, 0)), _multiply_matrices(vectors, self.linear_weights)]
        )

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return [rows]. A score above 0 is out of scope."""
        return self.convert_statistics(self.compute_statistics(features))

    def sample_features(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return [count, W] around the class means in turn, at about the threshold distance."""
        width = len(self.mean)
        noise = rng.normal(scale=self.thresholds[0] / width**0.5, size=(count, width))
        whitened = self.class_means[np.arange(count) % len(self.class_means)] + noise
        vectors = np.linalg.solve(np.eye(width) - self.directions @ self.directions.T, whitened.T).T
        return self.mean + vectors * width**0.5 / self.scale

    def convert_statistics(self, statistics: np.ndarray) -> np.ndarray:
        return _SCORE_SCALE * ((statistics - self.thresholds) / self.deviations).max(1)


def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`einsum` avoids numpy's BLAS threads, which would spin on the cores that torch needs for the next batch."""
    return np.einsum("ij,jk->ik", left, right)
