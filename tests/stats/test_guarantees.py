import numpy as np
import pytest

from finetune.schema.protocol import Protocol, Question, Rule
from finetune.stats.calibration import fit_temperature
from finetune.stats.certification import format_guarantee
from finetune.stats.quantization_margin import find_low_margin_examples, measure_margin
from finetune.stats.thresholds import (
    LOWEST,
    Calibration,
    DecisionPolicy,
    Guarantee,
    ModelScores,
    QuestionPolicy,
    compute_softmax,
)
from finetune.text.tokenization import Prompt
from tests.stats.simulation import QUESTIONS, certify, simulate_calibrations

CHOICE = QUESTIONS["choice"]
DRAW_COUNT = 150
MAX_BREAK_RATE = 0.05 + 2 * (0.05 * 0.95 / DRAW_COUNT) ** 0.5


@pytest.mark.parametrize(("question_type", "max_group_size"), [*((name, 1) for name in QUESTIONS), ("choice", 12)])
def test_label_guarantees_break_in_at_most_one_calibration_in_twenty(question_type, max_group_size):
    break_rates, coverage = simulate_calibrations(QUESTIONS[question_type], DRAW_COUNT, 1500, max_group_size, skill=3.1)
    assert break_rates.max() <= MAX_BREAK_RATE
    assert coverage > 0.4  # they were kept by thresholds, and not by never acting


@pytest.mark.parametrize("question_type", ["choice", "multilabel"])
def test_min_precision_breaks_in_at_most_one_calibration_in_twenty(question_type):
    question = Question.from_labels("ABCD", question_type)
    (break_rate,), coverage = simulate_calibrations(question, DRAW_COUNT, 2000, 1, skill=2.8, min_precision=0.95)
    assert break_rate <= MAX_BREAK_RATE and coverage > (0.9 if question_type == "choice" else 0.5)


def test_a_label_threshold_keeps_most_of_the_best_coverage():
    question = Question({"[A]": Rule(min_precision=0.95), **dict.fromkeys(("[B]", "[C]"), Rule())}, fallback="[B]")
    assert simulate_calibrations(question, 50, 2000, 1, skill=2.8)[1] >= 0.9


def test_grouped_rows_taken_as_independent_break_guarantees():
    assert simulate_calibrations(CHOICE, 60, 1000, 12, skill=3.1, trust_rows=True)[0].max() > 0.1


def make_separable_rows(count):
    targets = np.arange(count) % 2
    logits = 5 * np.eye(2)[targets] + np.random.default_rng(0).normal(0, 0.1, (count, 2))
    return logits, targets, np.zeros(count, dtype=bool), np.arange(count)


@pytest.mark.parametrize("rule", [Rule(min_precision=0.95), Rule(max_miss_rate=0.05)])
def test_59_correct_rows_certify_and_58_do_not(rule):
    question = Question({"[A]": rule, "[B]": Rule()}, fallback="[B]")
    (failed,), (certified,) = (certify(question, *make_separable_rows(2 * count))[1] for count in (58, 59))
    assert certified.threshold is not None and certified.override_rate == 0
    assert (failed.threshold, failed.additional_example_count, failed.override_rate) == (None, 2, 0.5)
    assert "cannot certify" in format_guarantee(failed) and "50%" in format_guarantee(failed)
    logits, _, is_out_of_scope, _ = make_separable_rows(10)
    selected = QuestionPolicy(question, guarantees=[failed]).predict_labels(logits, is_out_of_scope).selected
    assert set(selected) == {1 if rule.min_precision else 0}


def test_the_strictest_miss_rate_wins_even_over_an_abstention():
    guarantees = [
        Guarantee("q", "[B]", "max_miss_rate", 0.05, -2),
        Guarantee("q", "[C]", "max_miss_rate", 0.1, -2),
        Guarantee("q", "[A]", "min_precision", 0.95, 2),
    ]
    logits = np.array([[9, 0, 0, 0], [1, -9, -9, 0], [1, -9, 0, 0], [1, 0, 0.5, 0]])
    policy = QuestionPolicy(CHOICE, guarantees=guarantees)
    assert policy.predict_labels(logits, np.zeros(4, dtype=bool)).selected.tolist() == [0, 3, 2, 1]
    assert policy.predict_labels(logits, np.ones(4, dtype=bool)).selected.tolist() == [3, 3, 2, 1]


def test_the_temperature_is_recovered_and_a_few_rows_claim_no_certainty():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 5))
    assert fit_temperature(3 * logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)) == pytest.approx(3, rel=0.06)
    assert fit_temperature(3 * logits, logits + rng.logistic(size=logits.shape) > 0) == pytest.approx(3, rel=0.06)
    logits, targets, _, _ = make_separable_rows(6)
    assert compute_softmax(logits, fit_temperature(logits, targets)).max() < 0.9


def create_policy(guarantees=(), min_confidence=0):
    return DecisionPolicy(Protocol({"q": CHOICE}), Calibration(guarantees=list(guarantees)), min_confidence)


def wrap_logits(logits):
    return ModelScores(logits, np.full(len(logits), LOWEST))


def test_the_margin_check_covers_ties_every_threshold_and_nan():
    logits = np.array([[top, -9, -9, 0] for top in (3, 0.1, 2.1, np.nan, 1.45, 3)])
    scores = ModelScores(logits, np.array([-5, -5, -5, -5, -5, 0.1]))
    policy = create_policy([Guarantee("q", "[A]", "min_precision", 0.95, 2)], min_confidence=0.8)
    with np.errstate(invalid="ignore"):
        assert find_low_margin_examples(scores, 0.2, policy).tolist() == [False, True, True, True, True, True]


def test_a_measured_margin_holds_on_new_rows_and_few_rows_widen_it():
    rng = np.random.default_rng(0)
    exact = wrap_logits(rng.normal(size=(20_000, 4)))
    quantized = wrap_logits(exact.logits + 0.03 * rng.standard_t(5, size=exact.logits.shape))
    prompts = [Prompt((0,), (index // 20,) * 1000, (1,) * 10, 2) for index in range(400)]
    measured, from_few = (
        measure_margin(
            prompts[rows],
            *(ModelScores(*(array[rows] for array in scores)) for scores in (quantized, exact)),
            create_policy(),
        )
        for rows in (slice(400), slice(30))
    )
    is_flipped = quantized.logits.argmax(1) != exact.logits.argmax(1)
    is_missed = is_flipped & ~find_low_margin_examples(quantized, measured.margin, create_policy())
    assert is_flipped.mean() > 0.01 and is_missed.mean() < 0.002
    assert measured.passed and not from_few.passed and from_few.margin > measured.margin
    assert measured.rerun_rate < 0.3 < 0.8 < measured.rerun_work


def test_a_margin_covers_every_observed_flip():
    exact = np.tile([3.0, 0.0, -9.0, -9.0], (400, 1))
    quantized = exact + [0.01, 0, 0, 0]
    quantized[7, 0] = -1
    prompts = [Prompt((0,), (), (1,), 2)] * 400
    measured = measure_margin(prompts, wrap_logits(quantized), wrap_logits(exact), create_policy())
    assert (measured.margin, measured.agreement, measured.rerun_rate) == (4, 1, 1)
