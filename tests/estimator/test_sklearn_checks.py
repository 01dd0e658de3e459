"""scikit-learn's estimator checks. They generate numeric arrays, so a subclass converts each row to a text."""

import numpy as np
import pytest
from scipy.sparse import issparse
from sklearn.utils.estimator_checks import estimator_checks_generator

from finetune import DecisionClassifier
from tests.support import FILLER, ROOT, WORDS

VOCABULARY = np.array(sorted(set(" ".join([*WORDS.values(), FILLER]).split())))
INAPPLICABLE_CHECKS = {
    "check_array_api_input",
    "check_classifiers_multilabel_output_format_decision_function",
    "check_complex_data",
    "check_estimators_empty_data_messages",
    "check_estimators_nan_inf",
    "check_fit1d",
    "check_fit2d_predict1d",
}


class NumericAdapter(DecisionClassifier):
    def fit(self, X, y):
        return super().fit(convert_to_texts(X), y)

    def _decide(self, X):
        return super()._decide(convert_to_texts(X))

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = False
        tags.input_tags.two_d_array = True
        return tags


def convert_to_texts(X):
    """Replace each value by a word for its column and its integer part, keeping the shape."""
    if issparse(X):
        return X
    values = np.floor(np.asarray(X, dtype=float)).astype(int)
    return VOCABULARY[(values + 7 * np.arange(values.shape[-1])) % len(VOCABULARY)]


def get_check_name(check):
    return get_check_name(check.func) if hasattr(check, "func") else check.__name__


# One variant of each check: the others change the numeric array's dtype or memory layout, which the adapter discards.
CHECKS = {get_check_name(check): check for _, check in estimator_checks_generator(NumericAdapter())}


@pytest.mark.parametrize("name", sorted(CHECKS.keys() - INAPPLICABLE_CHECKS))
def test_estimator_check_passes(encoder_factory, name):
    check = CHECKS[name]
    options = {"word_scores": False}
    check(NumericAdapter(encoder_factory(), method="head", decision_layer=1, out_of_scope=False, train_options=options))


def test_manual_lists_the_inapplicable_checks():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert {name for name in CHECKS if f"`{name}`" in manual} == INAPPLICABLE_CHECKS
