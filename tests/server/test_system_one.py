"""Question matching, answer conversion and state conversion, without a model."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

from finetune.data.rows import parse_requests
from finetune.schema.decision import Answer, Decision
from finetune.schema.protocol import Protocol, Question, Rule
from finetune.schema.protocol_file import load_protocol
from finetune.server.batcher import Batcher
from finetune.server.errors import ApiError
from finetune.server.metrics import Metrics
from finetune.server.states import convert_input, convert_state
from finetune.server.system_one.answers import build_answer
from finetune.server.system_one.matching import QuestionMatcher
from finetune.server.system_one.request import RequestQuestion
from finetune.text.instructions import InstructionPolicy
from tests.support import SHARED

BOOLEAN_RULES = {"[FALSE]": Rule(), "[TRUE]": Rule()}
LEVEL_RULES = {"[0]": Rule("Can wait."), "[1]": Rule("This week."), "[2]": Rule("Today.")}
QUESTIONS = {
    "route": Question({"[BILLING]": Rule(), "[OTHER]": Rule()}, "choice", "Which team?", "[OTHER]"),
    "urgency": Question(LEVEL_RULES, "score", "How urgent is it?"),
    "follow_up": Question(LEVEL_RULES, "score", "When should we follow up?"),
    "harm": Question({"[0]": Rule("None."), "[1]": Rule("Some."), "[2]": Rule("Severe.")}, "score", "How harmful?"),
    "is_fraud": Question(BOOLEAN_RULES | {"[TRUE]": Rule(max_miss_rate=0.01)}, "boolean", "Is it fraud?"),
    "is_polite": Question(BOOLEAN_RULES, "boolean"),
    "tags": Question({"[CARD]": Rule(), "[LEGAL]": Rule(max_miss_rate=0.01)}, "multilabel", "Which tags apply?"),
}
ROUTE = {"type": "choice", "criteria": {"other": None, "billing": None}}
HARM = {"type": "score", "criteria": ["None.", "Some.", "Severe."]}


def create_noul(instructions):
    return {"type": "noul", "instructions": instructions}


def match_question(question, trained_questions=QUESTIONS, aliases=()):
    checkpoint = SimpleNamespace(protocol=Protocol(trained_questions), inputs=SimpleNamespace(labels_by_instruction={}))
    wordings = [trained.instruction for trained in trained_questions.values()]
    policy = InstructionPolicy([""], False, False, aliases, wordings)
    requested = TypeAdapter(RequestQuestion).validate_python(question)
    return QuestionMatcher(checkpoint, policy).match_questions({"urgency": requested})["urgency"]


@pytest.mark.parametrize(
    ("question", "expected_name"),
    [
        (ROUTE, "route"),
        (ROUTE | {"instructions": "Which of these applies?"}, "route"),
        (ROUTE | {"instructions": {"field": "urgency", "goal": "Triage a ticket."}}, "route"),
        (HARM, "harm"),
        (HARM | {"instructions": "when should we follow up", "criteria": ["a", "b", "c"]}, "follow_up"),
        (HARM | {"instructions": {"field": "harm", "question": "How urgent is it?"}, "criteria": [0, 1, 2]}, "urgency"),
        (create_noul("Is it fraud?"), "is_fraud"),
        (create_noul("is_polite"), "is_polite"),
        (create_noul({"field": "topics", "option": "card: About a card: debit or credit"}), "tags"),
        ({"type": "choice", "instructions": "Is it fraud?", "criteria": {"true": None, "false": None}}, "is_fraud"),
    ],
)
def test_matcher_selects_the_question_by_wording_and_options(question, expected_name):
    assert match_question(question).trained_name == expected_name


@pytest.mark.parametrize(
    ("question", "expected_message"),
    [
        (ROUTE | {"instructions": "Which team must not get it?"}, r"no trained question has the wording.*Which team\?"),
        (ROUTE | {"instructions": "How urgent is it?"}, "must name the labels of urgency"),
        (HARM | {"criteria": ["Can wait.", "This week.", "Today."]}, "matches urgency, follow_up"),
        (HARM | {"criteria": ["a", "b", "c"]}, "identify no trained question"),
        (HARM | {"instructions": "How harmful?", "criteria": ["Severe.", "b", "None."]}, "must name the labels"),
        (HARM | {"instructions": "How harmful?", "criteria": ["None.", "Some."]}, "must name the labels"),
        (create_noul(None), "matches is_fraud, is_polite"),
        (create_noul("Is it legitimate?"), "no trained question has the wording"),
        (create_noul({"field": "is_spam", "background": "Triage."}), "identify no trained question"),
        (create_noul("Which tags apply?"), "must name the labels of tags"),
        (create_noul({"question": "Which tags do not apply?", "option": "card"}), "no trained question has"),
        (create_noul({"question": "Which tags apply?", "option": "loan"}), "must name the labels of tags"),
    ],
)
def test_matcher_refuses_an_untrained_or_ambiguous_question(question, expected_message):
    with pytest.raises(ApiError, match=expected_message) as raised:
        match_question(question)
    assert raised.value.status == 422


def test_matcher_accepts_a_declared_alias():
    assert match_question(create_noul("A scam?"), aliases=["Is it fraud?=A scam?"]).trained_name == "is_fraud"


def test_matcher_checks_the_wording_of_a_protocol_with_one_question():
    trained_questions = {"route": QUESTIONS["route"]}
    assert match_question(ROUTE | {"instructions": "Which team?"}, trained_questions).trained_name == "route"
    with pytest.raises(ApiError, match="no trained question has the wording"):
        match_question(ROUTE | {"instructions": "Which team is at fault?"}, trained_questions)
    assert match_question(create_noul("is_polite"), {"is_polite": QUESTIONS["is_polite"]}).instruction is None
    assert match_question(HARM | {"criteria": ["a", "b", "c"]}, {"harm": QUESTIONS["harm"]}).labels["2"] == "[2]"


def test_matcher_maps_every_typed_decisions_question_with_shuffled_options():
    protocol_path = SHARED / "typed-decisions/protocol.yaml"
    if not protocol_path.is_file():
        pytest.skip("the public data sets are not beside this checkout")
    trained_questions = load_protocol(str(protocol_path)).questions
    rng = random.Random(0)
    for name, trained in trained_questions.items():
        labels = rng.sample(trained.labels, len(trained.labels))
        question = {"type": trained.type, "instructions": trained.instruction}
        if trained.type == "boolean":
            question["type"] = "noul"
            labels = ["[TRUE]", "[FALSE]"]
        elif trained.type == "score":
            question["criteria"] = [trained.decisions[label].description for label in labels]
        else:
            question["criteria"] = {label.strip("[]").lower(): None for label in labels}
        match = match_question(question, trained_questions)
        assert (match.trained_name, list(match.labels.values())) == (name, labels)


def create_abstention(label, probabilities, labels=None):
    predicted = max(probabilities, key=probabilities.get) if labels is None else None
    return Answer(label, predicted, probabilities, max(probabilities.values()), abstained=True, labels=labels)


def test_abstention_gives_a_uniform_answer_with_no_confidence():
    choice = build_answer("q", match_question(ROUTE), create_abstention("[OTHER]", {"[BILLING]": 0.9, "[OTHER]": 0.1}))
    assert (choice["choice"], choice["confidence"], choice["x_abstained"]) == ("other", 0, True)
    assert choice["probabilities"] == {"other": 0.5, "billing": 0.5}
    score = build_answer("q", match_question(HARM), create_abstention("[ABSTAIN]", {"[0]": 1, "[1]": 0, "[2]": 0}))
    assert (score["score"], score["confidence"], score["x_abstained"]) == (1, 0, True)
    abstention = create_abstention("[ABSTAIN]", {"[FALSE]": 0.9, "[TRUE]": 0.1})
    assert build_answer("q", match_question(create_noul("is_polite")), abstention)["noul"] == 0.5


def test_miss_rate_label_wins_over_an_abstention():
    abstention = create_abstention("[TRUE]", {"[FALSE]": 0.9, "[TRUE]": 0.1})
    answer = build_answer("q", match_question(create_noul("Is it fraud?")), abstention)
    assert (answer["noul"], answer["x_overridden"], answer["x_abstained"]) == (1, True, True)


def test_multilabel_answer_follows_guarantees_and_abstention_for_each_label():
    matches = [match_question(create_noul({"option": option})) for option in ("card", "legal")]
    abstention = create_abstention("[ABSTAIN]", {"[CARD]": 0.9, "[LEGAL]": 0.1}, labels=["[LEGAL]"])
    card, legal = (build_answer("q", match, abstention)["noul"] for match in matches)
    assert 0.4999 < card < 0.5 and legal == 1
    overridden = replace(abstention, label=None, abstained=False, labels=["[CARD]", "[LEGAL]"])
    assert [build_answer("q", match, overridden)["noul"] for match in matches] == [0.9, 1]


def test_metrics_count_an_abstention_apart_from_guarantee_overrides():
    decider = SimpleNamespace(protocol=Protocol(QUESTIONS), engine=SimpleNamespace(pool=None))
    metrics = Metrics({"m": decider}, Batcher(1, 1))
    abstention = create_abstention("[OTHER]", {"[BILLING]": 0.9, "[OTHER]": 0.1})
    metrics.record_decision("m", Decision(answers={"route": abstention}, out_of_scope=True))
    get_value = metrics.registry.get_sample_value
    assert get_value("finetune_abstentions_total", {"model": "m", "question": "route"}) == 1
    assert get_value("finetune_out_of_scope_total", {"model": "m"}) == 1
    assert get_value("finetune_fallbacks_total", {"model": "m"}) == 0


def create_checkpoint():
    return SimpleNamespace(prompt_format=SimpleNamespace(sort_keys=True))


TOOL_MESSAGES = [
    {"role": "user", "content": "List it"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "ls", "arguments": '{"path": "."}'}}]},
    {"role": "tool", "content": "a.txt"},
]
TOOL_ENTRIES = [
    {"thinking": "I will call ls."},
    {"tool_call": {"name": "ls", "args": {"path": "."}}},
    {"tool_return": {"name": "ls", "content": "a.txt"}},
]


@pytest.mark.parametrize(
    ("state", "training_row"),
    [
        ({"role": "user", "content": "List it"}, {"input": "List it"}),
        ({"role": "assistant", "content": "Done"}, {"input": "Done"}),
        ({"text": "List it", "done": []}, {"input": "List it"}),
        ({"text": "List it", "done": TOOL_ENTRIES}, {"messages": TOOL_MESSAGES}),
        (
            {"history": [{"user": "List it"}, *TOOL_ENTRIES], "text": "Thanks"},
            {"messages": [*TOOL_MESSAGES, {"role": "user", "content": "Thanks"}]},
        ),
        ({"text": "List it", "done": True}, {"input": {"text": "List it", "done": True}}),
    ],
)
def test_convert_state_gives_the_text_of_the_equivalent_training_row(state, training_row):
    actual, expected = parse_requests([convert_state(state, create_checkpoint()), training_row])
    assert actual.input == expected.input


@pytest.mark.parametrize("convert", [convert_input, convert_state])
def test_an_object_state_keeps_every_key(convert):
    state = {"context": "web", "amount": 5}
    actual, expected = parse_requests([convert(state, create_checkpoint()), {"input": state}])
    assert actual.input == expected.input
