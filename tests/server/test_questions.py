"""A five-question checkpoint on a real server, with System One clients and `/v1/decide`."""

from typing import Literal

import httpx
import pytest
from openai import OpenAI
from pydantic import BaseModel, Field, create_model
from pydantic_ai import Agent, Rubric, StructuredContent
from pydantic_ai.models.system_one import SystemOneModel
from pydantic_ai.providers.system_one import SystemOneProvider
from typesafe_sdk import TypeSafeClient

from finetune import Decider, RemoteDecider
from tests.server.conftest import read_metrics

STATE = {"note": "never bad the order", "context": "web"}
RISK_LEVELS = ["Harmless.", "Unclear.", "Dangerous."]
CLARITY_LEVELS = ["Vague.", "Partly clear.", "Exact."]
QUESTIONS = {
    "action": {"type": "choice", "criteria": {"deny": None, "approve": None, "ask": None}},
    "risk": {"type": "score", "instructions": "How risky is this?", "criteria": RISK_LEVELS},
    "clarity": {"type": "score", "criteria": CLARITY_LEVELS},
    "needs_human": {"type": "noul", "instructions": "A person must review this."},
    "abuse": {"type": "noul", "instructions": {"question": "Which tags apply?", "option": "abuse"}},
}


def post_decide(server, **body):
    return httpx.post(f"{server.url}/v1/decide", json=body, trust_env=False).raise_for_status().json()


def test_sdk_gets_five_answers_from_one_decision(five_question_server):
    expected = post_decide(five_question_server, input=STATE)["answers"]
    decision_count = read_metrics(five_question_server)["finetune_decisions_total", "", "support"]
    answers = TypeSafeClient(base_url=five_question_server.url, api_key="x").system_one(STATE, QUESTIONS).answers
    assert read_metrics(five_question_server)["finetune_decisions_total", "", "support"] == decision_count + 1
    assert answers["action"].choice == "deny"
    assert answers["risk"].score == pytest.approx(expected["risk"]["score"], abs=1e-4)
    assert answers["clarity"].score == pytest.approx(expected["clarity"]["score"], abs=1e-4)
    assert (round(answers["risk"].score), round(answers["clarity"].score)) == (2, 1)
    assert answers["needs_human"].noul == pytest.approx(expected["needs_human"]["probabilities"]["[TRUE]"], abs=1e-4)
    assert answers["abuse"].noul == pytest.approx(expected["tags"]["probabilities"]["[ABUSE]"], abs=1e-4)


def test_sdk_answers_do_not_depend_on_question_order_names_or_key_order(five_question_server):
    client = TypeSafeClient(base_url=five_question_server.url, api_key="x")
    client.system_one(STATE, QUESTIONS)  # fills the prefix cache, so that the next two compute the same tokens
    expected = client.system_one(STATE, QUESTIONS).answers
    names = list(QUESTIONS)
    new_names = dict(zip(names, names[1:] + names[:1], strict=True))
    renamed_questions = {new_names[name]: QUESTIONS[name] for name in reversed(names)}
    actual = client.system_one(dict(reversed(STATE.items())), renamed_questions).answers
    assert {name: actual[new_names[name]] for name in names} == expected


def test_pydantic_ai_fills_five_fields_in_any_order_under_any_names(five_question_server):
    fields = [
        (Literal["approve", "ask", "deny"], ...),
        (Rubric(RISK_LEVELS), Field(description="How risky is this?")),
        (Rubric(CLARITY_LEVELS), Field(description="How clear is the request?")),
        (bool, Field(description="A person must review this.")),
        (list[Literal["abuse", "routine", "follow up"]], Field(description="Which tags apply?")),
    ]
    model = SystemOneModel("jev-latest", provider=SystemOneProvider(base_url=five_question_server.url))

    def run_agent(ordered_fields, note):
        named_fields = dict(zip(("action", "risk", "clarity", "needs_human", "tags"), ordered_fields, strict=True))
        output_type = create_model("Triage", __base__=BaseModel, **named_fields)
        prompt = [StructuredContent(STATE | {"note": note})]
        return list(Agent(model, output_type=output_type).run_sync(prompt).output.model_dump().values())

    for note, expected in (
        ("never bad the order", ["deny", 2, 1, True, ["abuse", "follow up"]]),
        ("yes fine the order", ["approve", 0, 2, False, ["routine"]]),
    ):
        assert run_agent(fields, note) == expected
        assert run_agent(fields[::-1], note) == expected[::-1]


def test_decide_reads_an_object_as_the_state_that_training_read(five_question_server):
    rows = [STATE, {"input": STATE}, '{"context": "web",   "note": "never bad the order"}']
    decisions = post_decide(five_question_server, rows=rows)["decisions"]
    scores = [decision["answers"]["risk"]["score"] for decision in decisions]
    assert scores == pytest.approx([scores[0]] * 3, abs=1e-4)
    assert "label" not in decisions[0]
    assert sorted(decisions[0]["answers"]["tags"]["labels"]) == ["[ABUSE]", "[FOLLOW_UP]"]


def test_every_interface_keeps_all_fields_of_an_object_with_a_text_field(five_question_server):
    state = {"message": "good order", "note": "never bad the order"}
    remote = RemoteDecider(five_question_server.url)
    local = Decider.from_pretrained(five_question_server.checkpoint_directory)
    decisions = [
        remote.decide({"input": state}),
        remote.decide(state),
        *remote.decide_batch([state]),
        local.decide(state),
    ]
    scores = [decision.answers["risk"].score for decision in decisions]
    assert scores == pytest.approx([scores[0]] * 4, abs=1e-4)
    assert remote.decide(state["message"]).answers["risk"].score != pytest.approx(scores[0], abs=1e-4)


def test_metrics_count_the_labels_of_each_question(five_question_server):
    initial_values = read_metrics(five_question_server)
    post_decide(five_question_server, input=STATE)
    increased = {
        (key[3], key[1])
        for key, value in read_metrics(five_question_server).items()
        if key[0] == "finetune_answers_total" and value == initial_values.get(key, 0) + 1
    }
    single_labels = {("action", "[DENY]"), ("risk", "[2]"), ("clarity", "[1]"), ("needs_human", "[TRUE]")}
    assert increased == single_labels | {("tags", "[ABUSE]"), ("tags", "[FOLLOW_UP]")}


def test_model_list_serves_openai_clients_and_describes_the_questions(five_question_server):
    client = OpenAI(base_url=f"{five_question_server.url}/v1", api_key="x", max_retries=0)
    assert [model.id for model in client.models.list()] == ["support"]
    (model,) = httpx.get(f"{five_question_server.url}/v1/models", trust_env=False).json()["models"]
    assert list(model["x_questions"]) == ["action", "risk", "clarity", "needs_human", "tags"]
    expected = {"type": "score", "instruction": "How risky is this?", "labels": ["[0]", "[1]", "[2]"], "fallback": None}
    assert model["x_questions"]["risk"] == expected
