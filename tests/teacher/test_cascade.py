"""Routing between a local model and a teacher, and the agreement monitor."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from finetune import Cascade, Decision, InputError
from finetune.schema.decision import Answer
from finetune.schema.protocol import Protocol, Question, Rule
from finetune.schema.protocol_file import load_protocol
from finetune.teacher.answers import convert_to_abstention
from finetune.teacher.monitor import AgreementMonitor
from finetune.text.instructions import InstructionPolicy
from tests.support import reserve_closed_port
from tests.teacher.provider import ANSWERS, build_error, get_input, read_jsonl, run_provider
from tests.waiting import wait_until


class KeywordDecider:
    """Predicts CONFIRM, and abstains if the input starts with `unsure`."""

    protocol = load_protocol("confirm")
    checkpoint = SimpleNamespace(
        calibration=SimpleNamespace(min_precision=0.95), inputs=SimpleNamespace(trained_on_objects=False)
    )

    def __init__(self, instruction=protocol.instruction):
        policy = InstructionPolicy([instruction], accepts_any=False, accepts_calls=False, aliases=["Go on?"])
        self.renderer = SimpleNamespace(policy=policy, format=SimpleNamespace(instruction=instruction))

    def decide_batch(self, rows):
        probabilities = {"[CONFIRM]": 0.8, "[QUERY_MORE]": 0.1, "[REJECT]": 0.1}
        confident = Answer("[CONFIRM]", "[CONFIRM]", probabilities, 0.8)
        abstention = Answer("[QUERY_MORE]", "[CONFIRM]", probabilities, 0.8, abstained=True)
        return [Decision(answers={"decision": abstention if r.input.startswith("unsure") else confident}) for r in rows]


def test_only_abstentions_are_forwarded_and_they_do_not_certify(tmp_path):
    log_file = tmp_path / "log.jsonl"
    with (
        run_provider(lambda _: "REJECT") as provider,
        Cascade(KeywordDecider(), provider.url, log_file=log_file, teacher_sample_rate=0) as cascade,
    ):
        local, forwarded = cascade.decide_batch(["easy", "unsure"])
    assert (local.source, local.label) == ("local", "[CONFIRM]")
    assert (forwarded.source, forwarded.label, forwarded.abstained) == ("teacher", "[REJECT]", False)
    assert read_jsonl(log_file) == [
        {"label_source": "teacher", "random_sample": False, "input": "unsure", "labels": {"decision": "REJECT"}}
    ]
    assert cascade.get_statistics().local_rate == 0.5
    assert cascade.get_statistics().agreement == {"decision": None}


def test_logged_rows_have_the_instruction_that_the_checkpoint_was_trained_with(tmp_path):
    log_file = tmp_path / "log.jsonl"
    with run_provider(lambda _: "REJECT") as provider:
        cascade = Cascade(KeywordDecider("Is it safe?"), provider.url, log_file=log_file)
        cascade.decide_batch(["unsure", {"input": "unsure", "instruction": "Go on?"}])
    assert [record["instruction"] for record in read_jsonl(log_file)] == ["Is it safe?"] * 2


def test_random_sample_is_independent_of_abstention(tmp_path):
    log_file = tmp_path / "log.jsonl"
    with (
        run_provider(lambda _: "CONFIRM") as provider,
        Cascade(KeywordDecider(), provider.url, log_file=log_file, teacher_sample_rate=0.3, seed=0) as cascade,
    ):
        cascade.decide_batch(["easy", "unsure"] * 100)
    sampled = [record["input"] for record in read_jsonl(log_file) if record["random_sample"]]
    assert 18 <= sampled.count("easy") <= 42 and 18 <= sampled.count("unsure") <= 42
    assert cascade.get_statistics().agreement == {"decision": 1}


@pytest.mark.parametrize("response", [build_error(429, retry_after="3600"), build_error(400), "private nonsense"])
def test_teacher_failure_returns_the_local_decision_and_logs_no_row(tmp_path, response, caplog):
    log_file = tmp_path / "log.jsonl"
    with (
        run_provider(lambda _: response) as provider,
        Cascade(KeywordDecider(), provider.url, log_file=log_file, teacher_sample_rate=1) as cascade,
    ):
        sampled, abstention = cascade.decide_batch(["easy", "unsure"])
    assert (sampled.source, sampled.label, sampled.abstained) == ("local", "[CONFIRM]", False)
    assert (abstention.source, abstention.label, abstention.abstained) == ("local", "[QUERY_MORE]", True)
    assert (log_file.read_text(), cascade.get_statistics().teacher_failure_count) == ("", 2)
    assert "teacher" in caplog.text and "private" not in caplog.text


def test_slow_teacher_does_not_delay_local_answers():
    released = threading.Event()
    with (
        run_provider(lambda _: released.wait() and "REJECT") as provider,
        Cascade(KeywordDecider(), provider.url, teacher_sample_rate=0, teacher_concurrency=1) as cascade,
        ThreadPoolExecutor() as executor,
    ):
        forwarded = executor.submit(cascade.decide, "unsure")
        wait_until(lambda: provider.bodies)
        assert cascade.decide("easy").source == "local"
        assert not forwarded.done()
        released.set()
        assert forwarded.result().source == "teacher"


def test_unresponsive_teacher_costs_a_batch_one_timeout():
    released = threading.Event()
    with run_provider(lambda _: released.wait() and "REJECT") as provider:
        with Cascade(KeywordDecider(), provider.url, teacher_timeout=0.2, teacher_concurrency=2) as cascade:
            decisions = cascade.decide_batch([f"unsure {index}" for index in range(50)])
        released.set()
    assert all(decision.abstained for decision in decisions)
    assert set(map(get_input, provider.bodies)) <= {"unsure 0", "unsure 1"}


def test_falling_agreement_forwards_everything_and_then_abstains_in_an_outage(caplog):
    response = ["REJECT"]
    with run_provider(lambda _: response[0]) as provider, Cascade(KeywordDecider(), provider.url, seed=0) as cascade:
        decisions = cascade.decide_batch(["easy"] * 420)
        assert [decision.source for decision in decisions[-20:]] == ["teacher"] * 20
        assert cascade.get_statistics().is_forwarding_all
        assert "Forwarding every request" in caplog.text
        response[0] = build_error(401)
        assert cascade.decide("easy").abstained


def test_without_a_model_everything_is_forwarded(tmp_path, protocol_path):
    log_file = tmp_path / "log.jsonl"
    with run_provider(lambda _: ANSWERS) as provider:
        decision = Cascade(None, provider.url, protocol=protocol_path, log_file=log_file).decide("hello", reply=True)
    assert decision.reply == "I will start your refund."
    assert (decision.answers["urgency"].score, decision.answers["tags"].labels) == (2, ["[CARD]"])
    assert read_jsonl(log_file)[0]["random_sample"]
    with reserve_closed_port() as url:
        decision = Cascade(None, url, protocol=protocol_path).decide("hello")
    assert all(answer.abstained for answer in decision.answers.values())
    assert (decision.answers["intent"].label, decision.answers["tags"].labels) == ("[OTHER]", [])


def test_abstention_keeps_a_label_with_max_miss_rate():
    protocol = Protocol({"decision": Question({"[SAFE]": Rule(), "[URGENT]": Rule(max_miss_rate=0.01)})})
    decision = Decision("[URGENT]", "[SAFE]", {"[SAFE]": 0.9, "[URGENT]": 0.1})
    assert convert_to_abstention(decision, protocol).label == "[URGENT]"


@pytest.mark.parametrize(
    "options", [{"teacher_sample_rate": 5}, {"protocol": "route"}, {"teacher_api": "x"}, {"teacher_timeout": 0}]
)
def test_invalid_option_raises(options):
    with reserve_closed_port() as url, pytest.raises(InputError, match=next(iter(options))):
        Cascade(KeywordDecider(), url, **options)


def count_samples_until(monitor, agreement, is_alarmed, max_count):
    rng = random.Random(0)
    for sample_count in range(max_count):
        monitor.add_sample(rng.random() < agreement)
        if monitor.is_alarmed == is_alarmed:
            return sample_count
    return None


def test_monitor_alarms_only_below_the_target_and_recovers():
    assert count_samples_until(AgreementMonitor(0.95), 0.96, True, 5000) is None
    assert count_samples_until(AgreementMonitor(None), 0.1, True, 100) is None
    assert count_samples_until(AgreementMonitor(0.95), 0.91, True, 2000) is not None
    monitor = AgreementMonitor(0.95)
    assert count_samples_until(monitor, 0.6, True, 100) < 50
    assert count_samples_until(monitor, 0.9, False, 2000) is None
    assert count_samples_until(monitor, 0.99, False, 2000) is not None
