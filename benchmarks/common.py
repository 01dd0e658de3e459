"""What the benchmarks share: their options, Markdown output, and running a command for its time and memory."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_BACKENDS = ("torch", "onnx", "onnx-int8", "openvino", "openvino-int8")
BENCHMARK_DIRECTORY = Path(__file__).parent

_printed_columns = []


class ProcessResult(NamedTuple):
    output: str
    seconds: float
    peak_mb: int


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help="by default, all of them")
    parser.add_argument("--data", type=Path, required=True, help="holds NAME/train.jsonl and NAME/test.jsonl")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="where trained models are kept")
    return parser


def run_sections(description, functions):
    """Run the sections that the command line names, or all of them. Section `NAME` is the function `measure_NAME`."""
    by_name = {function.__name__.removeprefix("measure_"): function for function in functions}
    options = create_parser(f"{description} Sections: {', '.join(by_name)}.").parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.sections or by_name:
        print(f"\n### {name}", flush=True)
        _printed_columns.clear()
        by_name[name](options.data, options.work)


def print_row(name, **figures):
    """Print a row of a Markdown table. Other columns than the previous row's start a new table."""
    if list(figures) != _printed_columns:
        _printed_columns[:] = figures
        print(f"\n| | {' | '.join(figures).replace('_', ' ')} |\n|" + " --- |" * (len(figures) + 1))
    cells = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in figures.values())
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def draw_rows(rows, rows_per_label, seed):
    rng = random.Random(seed)
    rows_by_label = defaultdict(list)
    for row in rows:
        rows_by_label[row["output"]].append(row)
    return [row for members in rows_by_label.values() for row in rng.sample(members, rows_per_label)]


def get_split_paths(data, name):
    return data / name / "train.jsonl", data / name / "test.jsonl"


def time_call(function, *arguments):
    """Return the function's result and its duration in seconds."""
    start_time = time.perf_counter()
    return function(*arguments), time.perf_counter() - start_time


def run_python(*arguments, python=sys.executable):
    start_time = time.perf_counter()
    with subprocess.Popen([python, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return ProcessResult(output, time.perf_counter() - start_time, usage.ru_maxrss >> 10)


def run_finetune(*arguments):
    return run_python("-m", "finetune", *arguments)


def train_checkpoint(dataset_path, directory, *flags):
    """Return the command's seconds and peak MB. `flags` may start with the name of a config."""
    config = flags[:1] if flags and not str(flags[0]).startswith("-") else ()
    paths = ("--dataset_path", dataset_path, "--output_dir", directory, "--overwrite_output_dir", "True")
    result = run_finetune("train", *config, *paths, *flags[len(config) :])
    print(result.output, file=sys.stderr)
    return result.seconds, result.peak_mb


def ensure_checkpoint(dataset_path, directory, *flags):
    if not (directory / "checkpoint.json").exists():
        train_checkpoint(dataset_path, directory, *flags)
    return directory


def evaluate_checkpoint(directory, dataset_path, *flags):
    flags = "--dataset_path", dataset_path, "--json", "--compile", "False", *flags
    return json.loads(run_finetune("evaluate", "--model_path", directory, *flags).output)


def run_peer(name, train_path, test_path, work):
    output = run_python(BENCHMARK_DIRECTORY / "peers.py", name, train_path, test_path, work / name).output
    return json.loads(output.splitlines()[-1])


def run_encoder_peer(function_name, work, needs_peer_python, **arguments):
    """Call a function of `encoder_peers.py` in a new process, which is `PEER_PYTHON` if `needs_peer_python`."""
    python = os.environ.get("PEER_PYTHON", sys.executable) if needs_peer_python else sys.executable
    path = write_rows(work / "peer_arguments.json", [arguments | {"work": str(work)}])
    output = run_python(BENCHMARK_DIRECTORY / "encoder_peers.py", function_name, path, python=python).output
    return json.loads(output.splitlines()[-1])
