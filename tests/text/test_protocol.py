from dataclasses import asdict

import pytest

from finetune.errors import InputError
from finetune.schema.decision import Decision
from finetune.schema.protocol import Protocol, Rule
from finetune.schema.protocol_file import load_declared_protocol, load_protocol


def load(tmp_path, text):
    (tmp_path / "p.yaml").write_text(text)
    return load_protocol(str(tmp_path / "p.yaml"))


@pytest.mark.parametrize("name", ["confirm", "triage", "route"])
def test_packaged_protocols_request_no_guarantees(name):
    protocol = load_protocol(name)
    assert (
        len(protocol.labels) == 3
        and protocol.first_question.fallback in protocol.labels
        and not protocol.has_guarantees
    )


def test_yaml_booleans_and_brackets_are_read_as_labels(tmp_path):
    protocol = load(tmp_path, "fallback: [NO]\ndecisions:\n  [YES]: {min_precision: 95%}\n  no:\n  007: Secret\n")
    assert protocol.first_question.decisions == {"[YES]": Rule("", 0.95), "[NO]": Rule(), "[007]": Rule("Secret")}
    assert protocol.first_question.fallback == "[NO]"
    assert Protocol.from_dict(asdict(protocol)) == protocol


@pytest.mark.parametrize("decisions", ["[A, B]", "\n  - [A]\n  - b", "\n  - A: {description: x}\n  - B"])
def test_protocol_accepts_decisions_as_a_list(tmp_path, decisions):
    assert load(tmp_path, f"decisions: {decisions}").labels == ["[A]", "[B]"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("decisions:\n  A: {min_precision: 0.9}\n  B:", "p.yaml:2: .*needs a fallback"),
        ("decisions:\n  A: {min_precison: 0.9}\n  B:", "p.yaml:2: .*Did you mean min_precision"),
        ("decisions:\n  A:\n  B: {max_miss_rate: 5}", "p.yaml:3: .*fraction"),
        ("decisions:\n  A:\n  a:", "p.yaml:3: .*twice"),
        ("fallback: ASKK\ndecisions: [ASK, B]", r"p.yaml:1: .*Did you mean \[ASK\]"),
        ("fallback: A\ndecisions:\n  A: {min_precision: 0.9}\n  B:", "is the fallback"),
        ("decisions: [A\nname: b", "p.yaml:2: bad YAML"),
        ("[" * 5000, "bad YAML"),
        ("decisions: &loop [*loop]", "aliases"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
    ],
    ids=range(10),
)
def test_protocol_errors_name_their_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


def test_typed_labels_ignore_order_case_and_spaces():
    assert (
        load_declared_protocol(None, ["b ", "[A]"]).labels
        == load_declared_protocol(None, ["[a],[B]"]).labels
        == ["[A]", "[B]"]
    )


def test_a_label_expanded_by_the_shell_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "E").touch()
    with pytest.raises(InputError, match="shell"):
        load_declared_protocol(None, ["E", "[SOON]"])


def test_matches_compares_the_returned_label_and_raises_on_an_unknown_name():
    decision = Decision("[REJECT]", "[CONFIRM]", {"[CONFIRM]": 0.6, "[REJECT]": 0.4})
    assert decision.matches("REJECT") and decision.matches("[reject]") and not decision.matches("CONFIRM")
    with pytest.raises(ValueError, match=r"Did you mean \[REJECT\]"):
        decision.matches("REJCT")
