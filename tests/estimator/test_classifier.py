"""`DecisionClassifier` on texts, alone and inside scikit-learn's tools."""

import pickle
import re
import tempfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import finetune
from finetune import Decider, DecisionClassifier, InputError
from finetune.estimator.inputs import parse_inputs
from finetune.estimator.targets import TargetEncoder
from finetune.schema.labels import normalize_label
from tests.support import ROOT, make_rows

ROWS = make_rows(90)
TEXTS = [row["input"] for row in ROWS]
CLASS_INDICES = np.arange(len(ROWS)) % 3
TAGS = [[tag for tag in ("file", "order") if tag in text.split()] for text in TEXTS]


@pytest.fixture
def classifier(encoder_factory):
    return DecisionClassifier(encoder_factory(), method="head", decision_layer=1)


@pytest.mark.parametrize(
    "classes", [["us", "US", "out_of_scope"], ["nan", "a#b", ""], [10, -1, 2], [True, False, False]], ids=str
)
def test_predict_returns_classes_as_spelled(classifier, classes):
    y = [classes[index] for index in CLASS_INDICES]
    predicted = classifier.fit(TEXTS, y).predict(TEXTS)
    assert classifier.classes_.tolist() == sorted(set(classes))
    assert {type(value) for value in predicted.tolist()} == {type(classes[0])}
    assert classifier.score(TEXTS, y) == np.mean(predicted == np.array(y)) > 0.9
    assert (classifier.classes_[classifier.predict_proba(TEXTS).argmax(1)] == predicted).all()


@given(st.lists(st.text("aA _2[]\0", max_size=4) | st.just("x" * 300), min_size=2, unique=True))
def test_each_class_gets_a_distinct_valid_label(classes):
    labels = list(TargetEncoder("y", classes).labels.values())
    assert len(set(labels)) == len(classes)
    assert labels == [normalize_label(label) for label in labels]


def test_abstention_returns_a_class_unless_abstention_label_is_set(classifier):
    classifier.set_params(min_confidence=0.95).fit(TEXTS, CLASS_INDICES)
    texts = [*TEXTS, "the file", "it"]
    abstained = [decision.abstained for decision in classifier.decider_.decide_batch(texts)]
    assert 0 < sum(abstained) < len(texts)
    predicted = classifier.predict(texts).tolist()
    assert set(predicted) == {0, 1, 2}
    for label in (-1, "unsure"):
        expected = [label if is_abstained else value for is_abstained, value in zip(abstained, predicted, strict=True)]
        assert classifier.set_params(abstention_label=label).predict(texts).tolist() == expected


def test_model_selection_tools_accept_the_classifier(classifier):
    frame = pd.DataFrame({"text": TEXTS, "id": range(len(TEXTS))})
    pipeline = make_pipeline(FunctionTransformer(lambda table: table[["text"]]), classifier)
    assert (cross_val_score(pipeline, frame, CLASS_INDICES, cv=2, scoring="roc_auc_ovr") > 0.8).all()
    search = GridSearchCV(classifier, {"decision_layer": np.array([1, 2])}, cv=2, error_score="raise")
    search.fit(TEXTS, CLASS_INDICES)
    layer = search.best_estimator_.decider_.checkpoint.architecture.decision_layer
    assert layer == search.best_params_["decision_layer"]


@pytest.mark.parametrize("form", ["frame", "dicts"])
def test_several_targets_are_predicted_in_the_form_of_y(classifier, form):
    intents = [None if index % 7 == 0 else "abc"[value] for index, value in enumerate(CLASS_INDICES)]
    frame = pd.DataFrame({"Intent": intents, "is_bad": CLASS_INDICES == 1, "tags": TAGS})
    y = frame if form == "frame" else frame.to_dict("records")
    texts = pd.Series(TEXTS, index=range(100, 190))
    predicted = classifier.fit(texts, y).predict(texts)
    assert type(predicted) is type(y)
    assert form == "dicts" or predicted.index.equals(texts.index)
    assert [classes.tolist() for classes in classifier.classes_] == [["a", "b", "c"], [False, True], ["file", "order"]]
    assert [array.shape for array in classifier.predict_proba(texts)] == [(90, 3), (90, 2), (90, 2)]
    types = [question.type for question in classifier.decider_.protocol.questions.values()]
    assert types == ["choice", "boolean", "multilabel"]
    matches = pd.DataFrame(predicted).to_numpy() == frame.to_numpy()
    assert classifier.score(texts, y) == pytest.approx(matches[frame.notna()].mean())
    assert classifier.score(texts, y) > 0.8


def test_label_lists_and_an_indicator_matrix_are_predicted_in_their_form(classifier):
    predicted = classifier.fit(TEXTS, TAGS).predict(TEXTS).tolist()
    assert classifier.score(TEXTS, TAGS) == np.mean([a == b for a, b in zip(predicted, TAGS, strict=True)]) > 0.8
    indicator = np.array([["file" in tags, "order" in tags, False] for tags in TAGS], dtype=int)
    predicted = classifier.fit(TEXTS, indicator).predict(TEXTS)
    assert predicted.shape == (90, 3) and (predicted == indicator).mean() > 0.8


def test_fit_pickle_and_save_leave_no_temporary_directory(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    classifier.fit(TEXTS, ["abc"[index] for index in CLASS_INDICES])
    expected = classifier.predict_proba(TEXTS)
    restored = pickle.loads(pickle.dumps(classifier))
    assert restored.predict_proba(TEXTS) == pytest.approx(expected)
    restored.save_pretrained(tmp_path / "saved")
    assert list(tmp_path.glob("decision-tokens-*")) == []
    decision = Decider.from_pretrained(tmp_path / "saved").decide(TEXTS[0])
    assert [decision.probabilities[name] for name in "abc"] == pytest.approx(expected[0], abs=1e-2)
    with pytest.raises(InputError, match="overwrite_output_dir"):
        classifier.save_pretrained(tmp_path / "saved")
    classifier.save_pretrained(tmp_path / "saved", overwrite_output_dir=True)


def test_parse_inputs_reads_every_column_of_a_table_or_dict():
    records = [{"subject": "Refund", "label": "urgent", "id": 7}]
    expected = '{"subject": "Refund", "label": "urgent", "id": 7}'
    assert parse_inputs(records)[0].input == parse_inputs(pd.DataFrame(records))[0].input == expected
    for X in (["hi"], np.array(["hi"]), np.array([["hi"]]), pd.Series(["hi"]), pd.DataFrame({"body": ["hi"]})):
        assert [row.input for row in parse_inputs(X)] == ["hi"]


@pytest.mark.parametrize(
    ("X", "y", "parameters", "message"),
    [
        ("one text", [0], {}, "got str"),
        (np.zeros((2, 2)), [0, 1], {}, "without a vectorizer"),
        (["a", None], [0, 1], {}, "request 2"),
        (["a", "b"], [0], {}, "got 2 and 1"),
        (["a", "b"], [0, 0], {}, "only 1 class"),
        (["a", "b"], [0, "0"], {}, "got int, str"),
        (["a", "b"], [0.5, 1], {}, "continuous"),
        (["a", "b"], ["x", ["y"]], {}, "mixes lists"),
        (["a", "b", "c"], [0, 1, np.nan], {}, "index 2"),
        (["a", "b"], [0, 1], {"method": "lorra"}, "method must be"),
        (["a", "b"], [0, 1], {"min_confidence": 90}, "got 90"),
        (["a", "b"], [0, 1], {"train_options": {"lora_rnk": 4}}, "Did you mean lora_rank"),
        (["a", "b"], [0, 1], {"load_options": {"devise": "cpu"}}, "got 'devise'"),
        (["a", "b"], [0, 1], {"trainer": {"push_to_hub": True}}, "Use finetune.train"),
    ],
)
def test_fit_rejects_invalid_input_before_loading_a_model(X, y, parameters, message):
    with pytest.raises(InputError, match=message):
        DecisionClassifier("./no-such-model", **parameters).fit(X, y)


def test_manual_example_runs(encoder_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(DecisionClassifier.__init__.__kwdefaults__, "method", "head")
    monkeypatch.setattr(DecisionClassifier.__init__, "__defaults__", (encoder_factory(),))
    pd.DataFrame({"text": TEXTS, "intent": ["abc"[index] for index in CLASS_INDICES]}).to_csv("tickets.csv")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1], namespace)
    assert namespace["model"].classes_.tolist() == ["a", "b", "c"]


def test_manual_names_every_export_and_parameter():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in (*finetune.__all__, *DecisionClassifier().get_params()) if f"`{name}" not in manual] == []
