"""scikit-learn's `X` as rows. No column is detected, so every fold and every call reads the same fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import issparse

from finetune.data.rows import parse_requests
from finetune.data.tables import is_table_object, parse_table_object
from finetune.errors import InputError
from finetune.schema.row import Row


def parse_inputs(X: Any) -> list[Row]:
    """Convert texts, chats, dicts or a table to rows.

    Raises:
        InputError: If `X` has another type, or a row is empty.
    """
    if issparse(X) or (isinstance(X, np.ndarray) and X.dtype.kind not in "OUT"):
        kind = "a sparse matrix" if issparse(X) else "an array"
        raise InputError(f"X must hold texts, got {kind} of {X.dtype}. Pass the texts without a vectorizer.")
    if is_table_object(X):
        samples = [fields for _, fields, _ in parse_table_object(X)]
    elif getattr(X, "ndim", 1) == 2:
        samples = [dict(enumerate(values)) for values in np.asarray(X).tolist()]
    elif getattr(X, "ndim", 0) == 1 or (isinstance(X, Sequence) and not isinstance(X, str | bytes)):
        samples = list(X)
    else:
        raise InputError(f"X must be a list, an array or a table with a text in each row, got {type(X).__name__}.")
    return parse_requests([_build_request(sample) for sample in samples])


def _build_request(sample: Any) -> Any:
    if not isinstance(sample, Mapping) or sample.keys() in ({"instruction", "input"}, {"messages"}):
        return sample
    if len(sample) == 1:
        return {"input": next(iter(sample.values()))}
    return {"input": {str(name): value for name, value in sample.items()}}
