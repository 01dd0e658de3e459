"""Cross-validation folds."""

import numpy as np

FOLD_COUNT = 5


def split_folds(strata: np.ndarray, groups: np.ndarray, seed: int = 0) -> list[np.ndarray]:
    """Return the row indices of each fold, stratified, with groups kept whole. One group gives no folds."""
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    if len(first_rows) < 2:
        return []
    order = np.lexsort((np.random.default_rng(seed).random(len(first_rows)), strata[first_rows]))
    fold_by_row = (np.argsort(order) % FOLD_COUNT)[group_indices]
    return [np.flatnonzero(fold_by_row == fold) for fold in np.unique(fold_by_row)]
