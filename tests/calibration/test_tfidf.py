import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from finetune import Decider
from finetune.calibration.tfidf import fit_tfidf_classifier, select_ensemble_weight
from finetune.checkpoint.format import TFIDF_WEIGHTS
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row
from finetune.stats.targets import TargetTable
from finetune.stats.tfidf import INPUT, compute_overlap, count_terms
from finetune.text.tokenization import Prompt
from tests.support import make_rows, run_training, stack_probabilities, write_jsonl

NAMES = ["[CONFIRM]", "[QUERY_MORE]", "[REJECT]"]


def make_prompt(text, instruction=""):
    return Prompt((), (), (), 0, texts=(instruction, text))


def fit_classifier(prompts, labels, label_count, shareable=True):
    rows = [Row("", targets={"decision": {f"[{label}]": 1.0}}) for label in labels]
    table = TargetTable(rows, Protocol.from_labels(map(str, range(label_count))))
    return fit_tfidf_classifier(prompts, table, np.arange(len(rows)), shareable)


@pytest.mark.parametrize("labels", [2, 3])
def test_tfidf_logits_match_scikit_learn(labels):
    rows = {row["input"]: NAMES.index(row["output"]) for row in make_rows(300) if row["output"] in NAMES[:labels]}
    new = [row["input"].upper() for row in make_rows(20, seed=1)] + ["nothing known"]
    vectorizer = TfidfVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), sublinear_tf=True, min_df=2).fit([*rows, ""])
    svm = LinearSVC().fit(vectorizer.transform(rows), list(rows.values()))
    actual = fit_classifier(list(map(make_prompt, rows)), rows.values(), 4, shareable=False)(
        list(map(make_prompt, new))
    )
    expected = svm.decision_function(vectorizer.transform(new))
    np.testing.assert_allclose(actual[:, 1] if labels == 2 else actual[:, :3], expected, atol=0.03)
    assert (actual[:, labels:] == -1).all()


def test_rare_terms_and_numbers_are_not_stored_and_chinese_goes_by_character():
    texts = [f"退款 pin4821 {'zelinka' * (n < 9)} {'x' * n}" for n in range(20)]
    keys = set(fit_classifier(list(map(make_prompt, texts)), [0, 1] * 10, 2).keys.tolist())
    assert keys == count_terms("退款", INPUT).keys() and len(keys) == 3


def test_compute_overlap_weights_stems_by_length():
    assert compute_overlap('{"name": "get_forecast"}', "Forecasts, to go?") == 5 / 9
    assert compute_overlap("退款", "要退款吗") == 0.5 and compute_overlap("a ?", "?") == compute_overlap("", "a") == 0


def test_a_request_is_matched_to_a_tool_that_training_never_saw():
    def pairs(tools):
        return [make_prompt(f"Please {tool + 50 * miss} now", f"Tool: do_{tool}") for tool in tools for miss in (0, 1)]

    words = fit_classifier(pairs(range(100, 140)), [0, 1] * 40, 2)
    assert words(pairs(range(200, 210))).argmax(1).tolist() == [0, 1] * 10
    assert words([]).shape == (0, 2)


def test_the_ensemble_weight_is_zero_unless_tfidf_adds_information():
    rng = np.random.default_rng(0)
    targets = rng.integers(3, size=400)
    first, second, noise = (rng.normal(size=(400, 3)) + signal * np.eye(3)[targets] for signal in (1, 1, 0))
    assert select_ensemble_weight(first, second, targets) == 1 and select_ensemble_weight(noise, second, targets) >= 8
    assert (
        select_ensemble_weight(first, noise, targets)
        == select_ensemble_weight(noise[:20], second[:20], targets[:20])
        == 0
    )


def test_an_insignificant_gain_is_accepted_only_if_the_model_does_not_beat_the_prior():
    targets = np.arange(60) % 2
    right = np.eye(2)[targets]
    words = np.where(np.arange(60)[:, None] < 34, right, 1 - right)
    blank, half_sure = np.zeros((60, 2)), 9 * right * (np.arange(60)[:, None] % 6 < 1)
    assert select_ensemble_weight(blank, words, targets) > 0 and select_ensemble_weight(half_sure, words, targets) == 0


def test_tfidf_logits_improve_a_poor_model_and_survive_calibration_and_export(base, cli, tmp_path):
    rows, tests, directory = make_rows(600), make_rows(90, seed=5), tmp_path / "run"
    checkpoint = run_training(base(), directory, rows, {"max_steps": 1}, word_scores=True)
    assert checkpoint.training["accuracy_without_words"] < 0.9 < checkpoint.training["held_out"]["model"]
    assert (
        cli(
            "calibrate",
            "--model_path",
            directory,
            "--dataset_path",
            write_jsonl(tmp_path / "new.jsonl", tests),
            "--out_of_scope",
            False,
        )[0]
        == 0
    )
    assert cli("export", "--model_path", directory, "--output_dir", tmp_path / "onnx")[0] == 0
    ours, exported = (Decider.from_pretrained(path).decide_batch(tests) for path in (directory, tmp_path / "onnx"))
    assert [decision.label for decision in ours] == [row["output"] for row in tests]
    np.testing.assert_allclose(stack_probabilities(exported), stack_probabilities(ours), atol=1e-4)
    options = {"word_scores": True, "head": "token", "overwrite_output_dir": True}
    assert TFIDF_WEIGHTS not in run_training(base(), directory, rows, {"max_steps": 1}, **options).files
    assert not (directory / TFIDF_WEIGHTS).exists()
