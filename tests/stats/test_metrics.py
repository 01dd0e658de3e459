import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from finetune.stats.bounds import compute_effective_sample_size, compute_interval, count_required_trials
from finetune.stats.metrics import (
    compute_macro_f1,
    compute_micro_f1,
    compute_paired_p_value,
    compute_per_label_metrics,
    compute_reliability,
)


@pytest.mark.parametrize(("hits", "rows"), [(0, 5), (5, 5), (93, 100), (1, 2)])
def test_intervals_agree_with_scipy(hits, rows):
    assert compute_interval(hits / rows, rows) == pytest.approx(tuple(binomtest(hits, rows).proportion_ci()))


def test_required_trials_and_effective_sample_size():
    assert (count_required_trials(0, 0.05), count_required_trials(0, 0.1), count_required_trials(0.1, 0.1)) == (
        59,
        29,
        None,
    )
    assert compute_effective_sample_size(np.arange(12)) == 12 and compute_effective_sample_size(np.arange(12) // 4) == 3


def test_macro_f1_agrees_with_scikit_learn():
    targets, predicted = np.random.default_rng(0).integers([[4], [5]], size=(2, 200))
    assert compute_macro_f1(compute_per_label_metrics(predicted, targets, list("abcdef"))) == pytest.approx(
        f1_score(targets, predicted, average="macro", labels=range(4))
    )


def test_compute_reliability_matches_a_worked_example():
    assert compute_reliability(np.array([1.0, 0.96, 0.7]), np.array([True, False, True])).error == pytest.approx(
        (2 * 0.48 + 0.3) / 3
    )


def test_the_paired_test_counts_groups():
    first, second = np.array([True] * 9 + [False, True]), np.array([False] * 9 + [True, True])
    assert compute_paired_p_value(first, second, np.arange(11)) == pytest.approx(binomtest(1, 10).pvalue)
    assert (
        compute_paired_p_value(first, second, np.zeros(11)) == compute_paired_p_value(first, first, np.arange(11)) == 1
    )


def test_micro_f1_of_label_sets_agrees_with_scikit_learn():
    targets, predicted = np.random.default_rng(0).random((2, 50, 4)) < 0.3
    micro_f1 = compute_micro_f1(compute_per_label_metrics(predicted, targets, list("abcd")))
    assert micro_f1 == pytest.approx(f1_score(targets, predicted, average="micro"))
