import asyncio
import pickle

from finetune import Decision, RemoteDecider
from finetune.schema.decision import Answer
from tests.agents.stub_server import serve_decisions

DECISION = Decision(
    answers={
        "urgency": Answer("[ABSTAIN]", "[LOW]", {"[LOW]": 0.6, "[HIGH]": 0.4}, 0.6, abstained=True, score=0.4),
        "tags": Answer(None, None, {"[A]": 0.9, "[B]": 0.2}, 0.8, labels=["[A]"]),
    }
)


def test_remote_decider_returns_every_answer():
    with serve_decisions(DECISION) as server:
        decider = RemoteDecider(server.url)
        assert decider.decide("a") == asyncio.run(decider.adecide("a")) == DECISION


def test_remote_decider_sends_a_message_list_as_one_row():
    messages = [{"role": "system", "content": "Route it"}, {"role": "user", "content": "Hello"}]
    with serve_decisions(DECISION) as server:
        assert RemoteDecider(server.url).decide(messages) == DECISION
    assert server.requests[0]["rows"] == [{"instruction": "Route it", "input": "Hello"}]


def test_remote_decider_splits_a_large_batch():
    with serve_decisions(DECISION) as server:
        decider = RemoteDecider(server.url)
        assert len(decider.decide_batch(["a"] * 300)) == 300
        decider.decide_batch(["a"] * 20, reply=True)
        decider.decide_batch(["a" * 150_000] * 3)
    assert [len(request["rows"]) for request in server.requests] == [256, 44, 16, 4, 2, 1]


def test_remote_decider_keeps_its_arguments_when_pickled_after_use():
    with serve_decisions(DECISION) as server:
        decider = RemoteDecider(server.url, model="router", api_key="key")
        decider.decide("a")
        assert pickle.loads(pickle.dumps(decider)).decide("a") == DECISION
    assert (server.requests[1]["model"], server.requests[1]["authorization"]) == ("router", "Bearer key")


def test_remote_decider_does_not_pickle_a_key_from_the_environment(monkeypatch):
    monkeypatch.setenv("DECISION_TOKENS_API_KEY", "environment-key")
    assert b"environment-key" not in pickle.dumps(RemoteDecider("http://127.0.0.1:8000"))
