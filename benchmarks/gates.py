"""Gates beside TF-IDF and MiniLM: whether to call a tool at all, and whether a call's arguments are the right ones."""

import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from hashlib import sha256

import numpy as np
from common import finetune, peer, read, run_parts, show, train, write
from finetune.text.generate_traces import read_trace
from serving import started

from finetune import Decider, Gate, RemoteDecider, Validator


def compare_systems(name, paths, work, epochs):
    if not (work / name / "checkpoint.json").exists():
        train(paths[0], work / name, "--reply_weight", 0, "--num_train_epochs", epochs)
    lines = finetune("decide", "--model_path", work / name, "--input_file", paths[1], "--json", "--compile", "False")[0]
    predictions = {"ours": [json.loads(line)["predicted"] for line in lines.splitlines()]}
    predictions |= {system: peer(system, *paths, work / f"{name}-peers")["guesses"] for system in ("tfidf", "minilm")}
    targets = np.array([row["decision_token"] for row in read(paths[1])])
    for system, labels in predictions.items():
        allowed = np.array(labels)[targets != "[CONFIRM]"] == "[CONFIRM]"
        show(
            f"{name} {system}",
            accuracy=np.mean(targets == labels),
            wrong_calls_allowed=allowed.mean(),
            rows=len(targets),
        )


def when2call(data, work):
    compare_systems("when2call", [data / f"when2call/{split}.jsonl" for split in ("train", "test")], work, 3)


def relevance(data, work):
    """On the checkpoint that `promises.py` leaves, if there is one. That had a quarter fewer rows to train on."""
    compare_systems("bfcl", [data / f"bfcl-relevance/{split}.jsonl" for split in ("train", "test")], work, 2)


def generate_traces(data, split):
    """Each row's first call, and a copy with one argument changed within its schema. Split 3 to 1 by tool."""
    rows, rng = read(data / "tool-calls/bfcl.jsonl"), random.Random(0)
    rows = [row for row in rows if (sha256(row["calls"][0]["name"].encode()).digest()[0] < 64) == (split == "test")]
    values_by_key = defaultdict(list)  # real values, so that a wrong one is plausible
    for key, value in (item for row in rows for item in row["calls"][0]["arguments"].items()):
        values_by_key[key].append(value)
        values_by_key[type(value)].append(value)
    for row in rows:
        call = row["calls"][0]
        valid_arguments = [other["arguments"] for other in row["calls"]]
        for key in rng.choices(list(call["arguments"]), k=30) if call["arguments"] else ():
            value = call["arguments"][key]
            candidates = [other for other in values_by_key[key] if other != value] or values_by_key[type(value)]
            wrong_call = call | {"arguments": call["arguments"] | {key: rng.choice(candidates)}}
            if wrong_call["arguments"] not in valid_arguments and not Validator(row["tools"]).validate(wrong_call):
                for proposed, label in ((call, "[CONFIRM]"), (wrong_call, "[REJECT]")):
                    yield {"tools": row["tools"], "messages": row["request"], "call": proposed, "decision_token": label}
                break


def arguments(data, work):
    # The peers get the same text that the trainer renders from a trace.
    rendered = {
        s: [read_trace(row) | {"decision_token": row["decision_token"]} for row in generate_traces(data, s)]
        for s in ("train", "test")
    }
    compare_systems(
        "arguments", [write(work / f"arguments_{split}.jsonl", rows) for split, rows in rendered.items()], work, 3
    )


def latency(data, work):
    """`Gate.check` the first time that a tool is seen and the second, then the hook beside a bare request."""
    rows, gate = (
        list(generate_traces(data, "test"))[:120],
        Gate(Decider.from_pretrained(work / "arguments", compile=True)),
    )
    times = []
    for row in rows:
        start_time = time.perf_counter()
        gate.check(row["call"], row["messages"], row["tools"])
        times.append(1000 * (time.perf_counter() - start_time))
    show("median ms", new_tool=np.median(times[::2]), cached=np.median(times[1::2]))
    event = {"tool_name": "Bash", "tool_input": {"command": "ls"}}
    with started("finetune", "serve", "--model_path", work / "arguments") as (port, _):
        url = f"http://127.0.0.1:{port}"
        remote, hook = Gate(RemoteDecider(url)), [sys.executable, "-m", "finetune", "hook", "--url", url]
        runs = {
            "server": lambda: remote.check({"name": "Bash", "arguments": event["tool_input"]}),
            "hook": lambda: subprocess.run(hook, input=json.dumps(event).encode(), capture_output=True, check=True),
        }
        timestamps = {name: [time.perf_counter() for _ in range(21) if run() is not None] for name, run in runs.items()}
        show("median ms", **{name: 1000 * np.median(np.diff(values)) for name, values in timestamps.items()})


if __name__ == "__main__":
    run_parts(__doc__, [when2call, relevance, arguments, latency])
