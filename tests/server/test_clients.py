"""Existing decision clients, each pointed at a real server on loopback."""

from typing import Literal

import httpx2
import pytest
from langchain_core.messages import HumanMessage
from langchain_typesafe import Choice, TypeSafeClassifier
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.system_one import SystemOneModel
from pydantic_ai.providers.system_one import SystemOneProvider
from typesafe_sdk import TypeSafeClient, TypeSafeError

from finetune import RemoteDecider

GATE_CHOICE = {"type": "choice", "criteria": {"reject": "No", "[Confirm]": None, "query more": None}}
FINE_NOUL = {"type": "noul", "instructions": "Is it fine?"}
HARM_SCORE = {"type": "score", "instructions": "How bad is that?", "criteria": ["low", {"label": "Medium"}, "HIGH"]}


@pytest.fixture
def sdk(server):
    return TypeSafeClient(base_url=server.url, api_key="x")


def test_options_match_by_name_in_plain_and_compressed_bodies(server):
    sent_encodings = []
    http = httpx2.Client(
        event_hooks={"request": [lambda request: sent_encodings.append(request.headers.get("content-encoding"))]}
    )
    sdk = TypeSafeClient(base_url=server.url, api_key="x", http_client=http)
    for text in ("never bad the order", "never bad the order " * 60):
        expected = RemoteDecider(server.url).decide(text)
        response = sdk.system_one(text, {"gate": GATE_CHOICE})
        answer = response.answers["gate"]
        assert answer.choice == "reject" and response.request_id and response.model == "gate"
        assert answer.probabilities["[Confirm]"] == pytest.approx(expected.probabilities["[CONFIRM]"], abs=1e-5)
        assert answer.confidence == pytest.approx((answer.probabilities["reject"] - 1 / 3) / (2 / 3))
    assert sent_encodings == [None, "zstd"]
    assert [model.name for model in sdk.models.list().models] == ["gate", "yes_no", "two", "wary"]


def test_a_checkpoint_with_two_instructions_answers_both(sdk):
    good, bad = (
        sdk.system_one(text, {"a": FINE_NOUL, "b": HARM_SCORE}, model="two").answers
        for text in ("yes fine it", "never bad it")
    )
    assert good["a"].noul > 0.5 > bad["a"].noul and good["b"].score < 0.5 and bad["b"].score > 1.5
    reworded = sdk.system_one("never bad it", {"a": FINE_NOUL | {"instructions": "All well?"}}, model="two").answers[
        "a"
    ]
    assert reworded.noul == pytest.approx(bad["a"].noul, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "questions", "expected_message"),
    [
        ("gate", {"q": {"type": "choice", "criteria": {"allow": None, "deny": None, "ask": None}}}, "QUERY_MORE"),
        ("gate", {"q": {"type": "choice", "criteria": {"confirm": None, "reject": None}}}, "QUERY_MORE"),
        ("gate", {"q": GATE_CHOICE | {"criteria": GATE_CHOICE["criteria"] | {"REJECT": None}}}, "QUERY_MORE"),
        ("gate", {"q": FINE_NOUL}, "CONFIRM"),
        ("gate", {"q": HARM_SCORE}, "CONFIRM"),
        ("yes_no", {"q": FINE_NOUL, "r": FINE_NOUL | {"instructions": "Is it raining?"}}, "YES"),
        ("yes_no", {"q": FINE_NOUL | {"instructions": "Is it bad?"}}, "trained with 'Is it fine"),
        ("two", {"q": FINE_NOUL | {"instructions": "Does it contain a password?"}}, "trained with 'Is it fine"),
        ("two", {"q": FINE_NOUL | {"instructions": "How bad is that?"}}, "MEDIUM"),
        ("two", {"q": HARM_SCORE | {"criteria": ["low", "high"]}}, "MEDIUM"),
        ("yes_no", {"q": FINE_NOUL | {"instructions": {"field": "tags", "option": "card"}}}, "multilabel"),
        ("other", {"q": GATE_CHOICE}, "yes_no"),
    ],
)
def test_an_untrained_question_is_refused_with_the_trained_labels(sdk, model, questions, expected_message):
    with pytest.raises(TypeSafeError, match=expected_message) as raised:
        sdk.system_one("never bad it", questions, model=model)
    assert 400 <= raised.value.status < 500


def test_a_guarantee_override_shifts_the_probabilities_of_every_question_type(sdk, server):
    decision = RemoteDecider(server.url, model="wary").decide("never bad it")
    assert (decision.predicted, decision.label) == ("[NO]", "[YES]")
    choice = {"type": "choice", "criteria": {"no": None, "yes": None}}
    score = {"type": "score", "criteria": ["no", "yes"]}
    answers = sdk.system_one("never bad it", {"c": choice, "s": score, "n": FINE_NOUL}, model="wary").answers
    assert answers["c"].choice == max(answers["c"].probabilities, key=answers["c"].probabilities.get) == "yes"
    assert answers["c"].confidence < 0.05 and answers["s"].score == answers["n"].noul == 1


def test_pydantic_ai_fills_fields_from_two_instructions(server):
    class Verdict(BaseModel):
        fine: bool = Field(description="Is it fine?")
        harm: Literal["high", "low", "medium"] = Field(description="How bad is that?")

    provider = SystemOneProvider(base_url=server.url)
    agent = Agent(SystemOneModel("two", provider=provider), output_type=Verdict)
    assert agent.run_sync("never bad it").output == Verdict(fine=False, harm="high")
    assert agent.run_sync("yes fine it").output == Verdict(fine=True, harm="low")


def test_pydantic_ai_generic_wording_is_accepted(server):
    class Verdict(BaseModel):
        action: Literal["confirm", "reject", "query_more"]

    model = SystemOneModel("gate", provider=SystemOneProvider(base_url=server.url))
    assert Agent(model, output_type=Verdict).run_sync("never bad it").output.action == "reject"
    assert Agent(model, output_type=Verdict.__annotations__["action"]).run_sync("never bad it").output == "reject"


def test_langchain_gets_one_answer_for_equivalent_states(server):
    classifier = TypeSafeClassifier(base_url=server.url, api_key="x")
    question = Choice(instructions="Decide on rule 0.", criteria=GATE_CHOICE["criteria"])
    for state in (
        "maybe which order",
        HumanMessage("maybe which order"),
        [HumanMessage("maybe which order")],
        {"text": "maybe which order"},
    ):
        assert classifier.invoke({"state": state, "questions": {"q": question}}).answers["q"].choice == "query more"
