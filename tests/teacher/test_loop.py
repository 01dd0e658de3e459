"""The commands of docs/teacher.md, run in order on tiny models, and `serve --teacher` at each stage."""

import json
import random
import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from finetune import Decision, RemoteDecider
from tests.server.conftest import read_metrics
from tests.support import ROOT, WORDS, make_text, run_server
from tests.teacher.provider import build_error, get_input, read_jsonl, run_provider
from tests.waiting import wait_until

PAGE = (ROOT / "docs" / "teacher.md").read_text()
SUPPORT_LABELS = dict(zip(WORDS, ("BILLING", "DELIVERY", "ACCOUNT"), strict=True))
OUT_OF_SCOPE_TEXT = "0123 4567 ### ??? 89 %%% ZZZ"


def list_blocks(heading, language):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def list_commands(heading, teacher_url, base_model):
    script = "".join(list_blocks(heading, "sh")).replace("\\\n", " ")
    lines = script.replace("$TEACHER", teacher_url).replace("$MODEL", "large").splitlines()
    commands = [shlex.split(line)[1:] for line in lines]
    for command in commands:
        if command[0] == "audit":
            command += ["--model_name_or_path", ROOT / "tests" / "stored" / "encoder"]
        elif command[0] == "train" and "--init_from" not in command:
            command += ["--model_name_or_path", base_model, "--method", "head", "--decision_layer", 1]
    return commands


def make_texts(count, seed):
    rng = random.Random(seed)
    return [make_text(rng, rng.choice(list(WORDS))) for _ in range(count)]


def find_label(text):
    return next((label for label, words in WORDS.items() if set(words.split()) & set(text.split())), "REJECT")


@contextmanager
def run_serve_command(command):
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with (
        run_server(*command[1:], "--monitoring_port", 0, env=environment) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client,
    ):
        server.post = lambda path, **body: client.post(path, json=body).raise_for_status().json()
        yield server


def test_support_router_takes_over_from_its_teacher(cli, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("support.yaml").write_text(list_blocks("A support router", "yaml")[0])
    Path("requests.txt").write_text("\n".join(make_texts(500, seed=0)))
    Path("backlog.txt").write_text("\n".join(make_texts(520, seed=1)))
    released = threading.Event()

    def respond(body):
        text = get_input(body)
        if text.endswith("slow"):
            released.wait()
        return build_error(503, retry_after="0") if text.endswith("down") else SUPPORT_LABELS[find_label(text)]

    with run_provider(respond) as provider:
        label, audit, train, serve, select, retrain = list_commands("A support router", provider.url, base())
        assert [cli(*command)[0] for command in (label, audit, train)] == [0, 0, 0]
        with run_serve_command(serve) as server, ThreadPoolExecutor() as executor:
            texts = make_texts(200, seed=2)
            decisions = RemoteDecider(server.url).decide_batch(texts)
            sources = [decision.source for decision in decisions]
            assert sources.count("local") > 150
            expected_labels = [SUPPORT_LABELS[find_label(text)] for text in texts]
            assert sum(map(Decision.matches, decisions, expected_labels, strict=True)) >= 190
            assert len(read_jsonl(Path("traffic.jsonl"))) == sources.count("teacher") > 0
            metrics = read_metrics(server)
            assert metrics["finetune_cascade_local_rate", "router"] == sources.count("local") / 200
            assert 0.5 < metrics["finetune_teacher_agreement", "router", "decision"] <= 1

            slow_response = executor.submit(server.post, "/v1/decide", input=f"{OUT_OF_SCOPE_TEXT} slow")
            wait_until(lambda: get_input(provider.bodies[-1]).endswith("slow"))
            assert server.post("/v1/decide", input=texts[0])["label"] == f"[{expected_labels[0]}]"
            assert not slow_response.done()
            released.set()
            assert slow_response.result()["source"] == "teacher"

            abstention = server.post("/v1/decide", input=f"{OUT_OF_SCOPE_TEXT} down")
            assert (abstention["label"], abstention["source"]) == ("[ABSTAIN]", "local")
            question = {"type": "choice", "criteria": dict.fromkeys(SUPPORT_LABELS.values())}
            response = server.post("/v1/systemone", state=OUT_OF_SCOPE_TEXT, questions={"route": question})
            assert (response["answers"]["route"]["choice"], response["x_source"]) == ("DELIVERY", "teacher")
        assert [cli(*command)[0] for command in (select, retrain)] == [0, 0]
        python_example = list_blocks("From Python", "python")[0]
        exec(python_example, {"teacher_url": provider.url, "teacher_model": "large"})
    assert (
        json.loads(cli("decide", "--model_path", "out/router-2", "--json", "yes sure")[1])["predicted"] == "[BILLING]"
    )


def test_shell_gate_starts_from_its_protocol_alone(cli, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shell.yaml").write_text(list_blocks("A shell-command gate", "yaml")[0])
    rng = random.Random(0)

    def respond(body):
        prompt = body["messages"][-1]["content"]
        if not prompt.startswith("Write"):
            return build_error(401) if get_input(body).endswith("down") else find_label(get_input(body))
        label = re.search(r'"decision" is (\w+)', prompt)
        return {"examples": [make_text(rng, label[1]) if label else str(rng.random()) for _ in range(10)]}

    with run_provider(respond) as provider:
        generate, forward, train, serve = list_commands("A shell-command gate", provider.url, base())
        assert cli(*generate)[0] == 0
        with run_serve_command(forward) as server:
            client = RemoteDecider(server.url)
            assert client.labels == ["[CONFIRM]", "[QUERY_MORE]", "[REJECT]"]
            assert {decision.source for decision in client.decide_batch(make_texts(200, seed=0))} == {"teacher"}
            question = {"type": "choice", "criteria": dict.fromkeys(WORDS)}
            response = server.post("/v1/systemone", model="jev-latest", state="never", questions={"gate": question})
            assert response["answers"]["gate"]["choice"] == "REJECT"
            assert client.decide("yes down").label == "[QUERY_MORE]"
            assert read_metrics(server)["finetune_teacher_failures_total", "shell"] == 1
        assert [record["random_sample"] for record in read_jsonl(Path("commands.jsonl"))] == [True] * 201
        assert cli(*train)[0] == 0
        with run_serve_command(serve) as server:
            assert server.post("/v1/decide", input="never stop")["label"] == "[REJECT]"


def test_reply_follows_the_teachers_label(converged_checkpoint):
    with run_provider(lambda _: "REJECT") as provider:
        flags = "--model_path", converged_checkpoint.folder, "--teacher", provider.url, "--teacher_sample_rate", 1
        with run_serve_command(["serve", *flags]) as server:
            client = RemoteDecider(server.url)
            request = {"instruction": "Decide on rule 0.", "input": "yes fine"}
            expected_reply = client.reply(request, "REJECT")
            decision = client.decide(request, reply=True)
            streamed_decision, text_deltas = client.decide_stream(request)
            assert (decision.label, decision.source) == (streamed_decision.label, "teacher") == ("[REJECT]", "teacher")
            assert decision.reply == "".join(text_deltas).strip() == expected_reply != ""


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--model_path", "absent", "--log_file", "log.jsonl"], "--log_file has no effect"),
        (["--teacher", "http://127.0.0.1:1"], "--model_path or --protocol"),
        (["--model_path", "absent", "--teacher", "localhost"], "not an HTTP URL"),
    ],
)
def test_invalid_flags_are_reported_before_loading(cli, flags, expected_message):
    status, _, errors = cli("serve", *flags)
    assert status == 2
    assert expected_message in errors
