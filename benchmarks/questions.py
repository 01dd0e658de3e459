"""Several typed questions: accuracy with soft and hard targets, multi-label F1, and latency against one question."""

import json
from functools import partial

import numpy as np
import yaml
from common import (
    ensure_checkpoint,
    evaluate_checkpoint,
    get_split_paths,
    print_row,
    read_rows,
    run_sections,
    time_call,
    train_checkpoint,
    write_rows,
)
from serving import start_server

from finetune import Decider, RemoteDecider


def measure_typed(data, work):
    train_path, test_path = get_split_paths(data, "typed-decisions")
    hard_rows = [
        row | {"labels": {name: max(target, key=target.get) for name, target in row["labels"].items()}}
        for row in read_rows(train_path)
    ]
    for name, path in (("soft", train_path), ("hard", write_rows(work / "typed-hard.jsonl", hard_rows))):
        directory = work / f"typed-{name}"
        seconds, _ = train_checkpoint(path, directory, "--protocol", data / "typed-decisions/protocol.yaml")
        scores = evaluate_checkpoint(directory, test_path)
        print_row(f"{name} targets", accuracy=100 * scores["accuracy"], ece=scores["ece"], seconds=seconds)


def measure_multilabel(data, work):
    train_path, test_path = get_split_paths(data, "nlupp-banking")
    seconds, _ = train_checkpoint(train_path, work / "nlupp")
    print_row("nlupp-banking", micro_f1=evaluate_checkpoint(work / "nlupp", test_path)["micro_f1"], seconds=seconds)


def measure_latency(data, work):
    """The first kind of case, on a checkpoint with its five questions and on one with only the first."""
    train_rows, test_rows = map(read_rows, get_split_paths(data, "typed-decisions"))
    protocol = yaml.safe_load((data / "typed-decisions/protocol.yaml").read_bytes())
    names = list(train_rows[0]["labels"])
    directories = []
    for selected in (names[:1], names):
        directory = work / f"questions-{len(selected)}"
        rows = [
            {"input": row["input"], "labels": {name: row["labels"][name] for name in selected}}
            for row in train_rows
            if names[0] in row["labels"]
        ]
        questions = {name: protocol["questions"][name] for name in selected}
        (work / "questions.yaml").write_text(json.dumps({"questions": questions}))
        path = write_rows(work / "questions.jsonl", rows)
        directories.append(ensure_checkpoint(path, directory, "--protocol", work / "questions.yaml"))
    requests = [{"input": row["input"]} for row in test_rows if names[0] in row["labels"]]

    def compare_latency(interface, deciders):
        seconds = [[time_call(decider.decide, request)[1] for decider in deciders] for request in requests * 2]
        one, five = 1000 * np.median(seconds[len(requests) :], axis=0)
        print_row(interface, one_question_ms=one, five_questions_ms=five, ratio=five / one)

    compare_latency("in process", list(map(partial(Decider.from_pretrained, compile=True), directories)))
    with start_server("finetune", "serve", "--model_path", *directories, "--compile", "True") as (port, _):
        compare_latency("HTTP", [RemoteDecider(f"http://127.0.0.1:{port}", model=path.name) for path in directories])


if __name__ == "__main__":
    run_sections(__doc__, [measure_typed, measure_multilabel, measure_latency])
