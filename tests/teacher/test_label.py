"""`finetune label`: no row is lost, mislabelled or paid for twice."""

import csv
import json
import subprocess
import sys
import threading
from collections import Counter

import pytest

from finetune import Decider
from finetune.data.columns import Columns
from finetune.data.validation import load_labelled_rows
from finetune.schema.protocol_file import load_protocol
from finetune.teacher.selection import rank_by_margin
from tests.support import ROOT, make_rows, reserve_closed_port, write_jsonl
from tests.teacher.provider import ANSWERS, build_completion, build_error, get_input, read_jsonl, run_provider
from tests.waiting import wait_until

LABELS = ("CONFIRM", "REJECT", "QUERY_MORE")
TEXTS = [f"request number {index}" for index in range(30)]


def get_expected_label(text):
    return LABELS[int(text.split()[-1]) % 3]


def respond_correctly(body):
    return {"decision": get_expected_label(get_input(body))}


@pytest.fixture
def output_file(tmp_path):
    return tmp_path / "labelled.jsonl"


@pytest.fixture
def arguments(tmp_path, output_file):
    dataset = write_jsonl(tmp_path / "requests.jsonl", [{"input": text} for text in TEXTS])
    return ["label", "--dataset_path", dataset, "--protocol", "confirm", "--output_file", output_file]


def assert_all_labelled(output_file):
    actual = [(record["input"], record["labels"]["decision"]) for record in read_jsonl(output_file)]
    assert actual == [(text, get_expected_label(text)) for text in TEXTS]


def test_output_trains_every_question_and_duplicates_share_a_request(cli, tmp_path, output_file, protocol_path):
    dataset = write_jsonl(tmp_path / "requests.jsonl", [{"input": "refund me"}] * 2 + [{"input": "my card"}])
    with run_provider(lambda _: ANSWERS) as provider:
        flags = "--protocol", protocol_path, "--teacher", provider.url, "--output_file", output_file
        status, output, _ = cli("label", "--dataset_path", dataset, *flags)
    assert (status, len(provider.bodies)) == (0, 2)
    assert "3 rows with 20 input and 4 output tokens" in output
    assert [record["labels"] for record in read_jsonl(output_file)] == [ANSWERS] * 3
    rows = load_labelled_rows(str(output_file), Columns(), load_protocol(str(protocol_path))).get_valid_rows()
    assert [(len(row.targets), row.can_certify) for row in rows] == [(4, True)] * 3


def test_faulty_teacher_mislabels_no_row_and_a_rerun_asks_only_for_the_failures(cli, arguments, output_file):
    attempts = Counter()
    released = threading.Event()
    transient_faults = {0: build_error(429, retry_after="0.1"), 1: build_error(500), 2: "not a label"}
    persistent_faults = {
        4: build_completion(None, refusal="I cannot help"),
        5: "CONFIRM or REJECT",
        6: build_completion('{"decision": "REJECT"}', "length"),
        7: build_error(400, "the prompt is too long"),
    }

    def respond(body):
        index = TEXTS.index(get_input(body))
        attempts[index] += 1
        if index == 3:
            released.wait()
        transient_fault = transient_faults.get(index) if attempts[index] == 1 else None
        return transient_fault or persistent_faults.get(index) or respond_correctly(body)

    with run_provider(respond) as provider:
        status, _, errors = cli(*arguments, "--teacher", provider.url, "--teacher_timeout", 1)
        released.set()
    assert status == 1
    assert [line for line in range(1, 31) if f"requests.jsonl:{line}:" in errors] == [4, 5, 6, 7, 8]
    assert len(read_jsonl(output_file)) == 25
    with run_provider(respond_correctly) as provider:
        assert cli(*arguments, "--teacher", provider.url)[0] == 0
    assert sorted(map(get_input, provider.bodies)) == TEXTS[3:8]
    assert_all_labelled(output_file)


def test_killed_run_resumes_without_paying_twice(cli, arguments, output_file):
    budget = threading.Semaphore(12)

    def respond(body):
        budget.acquire()
        return respond_correctly(body)

    with run_provider(respond) as provider:
        command = [sys.executable, "-m", "finetune", *map(str, arguments), "--teacher", provider.url]
        with subprocess.Popen(command, cwd=ROOT) as process:
            try:
                wait_until(lambda: output_file.exists() and output_file.read_bytes().count(b"\n") == 12)
            finally:
                process.kill()
        budget.release(100)
    with output_file.open("a") as file:
        file.write('{"label_source": "teacher", "random_sample": true, "inp')
    with run_provider(respond_correctly) as provider:
        assert cli(*arguments, "--teacher", provider.url)[0] == 0
    assert len(provider.bodies) == 18
    assert_all_labelled(output_file)


def test_unavailable_teacher_stops_the_run(cli, arguments):
    with reserve_closed_port() as url:
        status, _, errors = cli(*arguments, "--teacher", url)
    assert status == 2
    assert "resume" in errors


@pytest.mark.parametrize(
    "content",
    [
        "notes without a final newline",
        '{"input": "mine", "label": "CONFIRM"}\n',
        '{"label_source": "teacher", "input": "a", "labels": {"decision": "OTHER_PROTOCOL"}}\n',
    ],
)
def test_foreign_output_file_is_left_unchanged(cli, arguments, output_file, content):
    output_file.write_text(content)
    with run_provider(respond_correctly) as provider:
        assert cli(*arguments, "--teacher", provider.url)[0] == 2
    assert (output_file.read_text(), provider.bodies) == (content, [])


def test_larger_random_budget_reuses_the_smaller_sample(cli, arguments, output_file):
    with run_provider(respond_correctly) as provider:
        for max_rows in (5, 12):
            cli(*arguments, "--teacher", provider.url, "--max_rows", max_rows)
    assert len(provider.bodies) == 12
    assert [record["random_sample"] for record in read_jsonl(output_file)] == [True] * 12


def test_model_selects_uncertain_unseen_rows_that_do_not_certify(cli, tmp_path, output_file, converged_checkpoint):
    training_rows = make_rows(900, replies=True, instructions=2)[:20]
    ambiguous = [
        {"instruction": "Decide on rule 0.", "input": text} for text in ("yes never", "sure maybe", "bad what")
    ]
    pool = training_rows + make_rows(30, seed=1) + ambiguous
    dataset = write_jsonl(tmp_path / "pool.jsonl", pool)
    with run_provider(lambda _: "CONFIRM") as provider:
        flags = "--dataset_path", dataset, "--model_path", converged_checkpoint.folder, "--output_file", output_file
        assert cli("label", *flags, "--teacher", provider.url, "--max_rows", 5)[0] == 0
        records = read_jsonl(output_file)
        decisions = Decider.from_pretrained(converged_checkpoint.folder).decide_batch(pool[20:])
        least_confident = pool[20 + min(range(len(decisions)), key=lambda index: decisions[index].confidence)]
        assert least_confident["input"] in [record["input"] for record in records]
        assert [record["random_sample"] for record in records] == [False] * 5
        assert cli("label", *flags, "--teacher", provider.url, "--max_rows", len(pool) - 1)[0] == 0
        assert not {row["input"] for row in training_rows} & {record["input"] for record in read_jsonl(output_file)}
        assert cli("label", *flags, "--teacher", provider.url)[0] == 0
    assert all(record["random_sample"] for record in read_jsonl(output_file))


def test_rank_by_margin_spreads_rows_over_boundaries():
    margins = [(0.01, ("A", "B")), (0.02, ("A", "B")), (0.03, ("A", "C")), (0.9, ("B", "C"))]
    assert rank_by_margin(margins) == [0, 2, 1, 3]


def test_spreadsheet_cells_stay_text_and_the_filled_in_file_trains(cli, tmp_path, protocol_path):
    texts = ["=1+1", "-rf /", "@home", "007", 'a "quote", and\na line', "café"]
    dataset = write_jsonl(tmp_path / "requests.jsonl", [{"input": text} for text in texts])
    path = tmp_path / "todo.csv"
    arguments = "label", "--dataset_path", dataset, "--protocol", protocol_path, "--output_file", path
    assert cli(*arguments)[0] == 0
    with path.open(encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file))
    assert not any(record["input"].strip().startswith(tuple("=+-@0")) for record in records)
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        labels = {"intent": "refund", "urgency": "low", "needs_human": "TRUE", "tags": "card, account"}
        writer.writerows(record | labels for record in records)
    content = path.read_bytes()
    rows = load_labelled_rows(str(path), Columns(), load_protocol(str(protocol_path))).get_valid_rows()
    assert [row.input for row in rows] == texts
    assert json.dumps(rows[0].targets["tags"], sort_keys=True) == '{"[ACCOUNT]": 1.0, "[CARD]": 1.0}'
    assert (cli(*arguments)[0], path.read_bytes()) == (2, content)
