"""Time and peak memory through Python, the command line and HTTP, at the usual size and at ten times that."""

import json
import random
from pathlib import Path

from common import (
    DECODER,
    ensure_checkpoint,
    print_row,
    read_rows,
    run_finetune,
    run_python,
    run_sections,
    train_checkpoint,
    write_rows,
)
from serving import start_server

SIZES = {"usual": (10_000, 100), "large": (100_000, 1000)}
STEPS = 200
COUNTRIES = "France Japan Brazil Kenya Canada Spain India Norway Chile Egypt Poland Vietnam Ghana".split()  # noqa: SIM905
LENGTHS = (800, 8000)

CLIENT_SCRIPT = """
import json, sys, time
from finetune import Decider, RemoteDecider
source, rows = sys.argv[1], [json.loads(line)["input"] for line in open(sys.argv[2])]
decider = RemoteDecider(source) if "://" in source else Decider.from_pretrained(source, compile=True)
decider.decide("Hello")
start_time = time.perf_counter()
for start in range(0, len(rows), 1000):
    decider.decide_batch(rows[start : start + 1000])
print(time.perf_counter() - start_time)
"""
PEER_SCRIPT = """
import json, sys, time, torch
from transformers import AutoModel, AutoTokenizer
model = AutoModel.from_pretrained(sys.argv[1], dtype=torch.bfloat16, num_hidden_layers=int(sys.argv[3]))
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
with torch.inference_mode():
    model(**tokenizer("Hello", return_tensors="pt"))
    start_time = time.perf_counter()
    for line in open(sys.argv[2]):
        model(**tokenizer(json.loads(line)["input"], return_tensors="pt"), use_cache=False)
print(time.perf_counter() - start_time)
"""


def synthesize_rows(data, work, size, split):
    """banking77's queries, each from a country. A label is an intent in a country."""
    (count, labels), rng = SIZES[size], random.Random(split)
    rows = read_rows(data / f"banking77/{split}.jsonl")
    intents = sorted({row["decision_token"] for row in rows})
    pairs = [(row, n) for row in rows for n in range(13) if 77 * n + intents.index(row["decision_token"]) < labels]
    synthetic_rows = [
        {
            "input": f"{row['input']} I am in {COUNTRIES[n]}, case {rng.randrange(1000)}.",
            "label": f"{row['decision_token'][1:-1]} {COUNTRIES[n]}",
        }
        for row, n in rng.choices(pairs, k=count)
    ]
    return write_rows(work / f"{size}-{split}.jsonl", synthetic_rows)


def time_command(name, *words):
    _, seconds, peak = run_finetune(*words)
    print_row(name, seconds=seconds, peak_mb=round(peak))


def time_each_interface(name, model, rows):
    output, _, peak = run_python("-c", CLIENT_SCRIPT, model, rows)
    print_row(f"{name}, Python", seconds=float(output), peak_mb=round(peak))
    time_command(f"{name}, command line", "decide", "--model_path", model, "--input_file", rows)
    with start_server("finetune", "serve", "--model_path", model, "--compile", "True") as (port, server):
        output = run_python("-c", CLIENT_SCRIPT, f"http://127.0.0.1:{port}", rows)[0]
        peak = int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    print_row(f"{name}, HTTP", seconds=float(output), peak_mb=peak >> 10)


def measure_training(data, work):
    """The `fast` config for a fixed number of steps, so that what grows is all but the steps."""
    for size in SIZES:
        rows, model = synthesize_rows(data, work, size, "train"), work / size
        time_command(f"check, {size}", "check", "--dataset_path", rows)
        seconds, peak = train_checkpoint(rows, model, "fast", "--max_steps", STEPS)
        steps = json.loads((model / "checkpoint.json").read_text())["training"]["seconds"]
        print_row(f"train, {size}", seconds=seconds, in_steps=steps, peak_mb=round(peak))


def measure_deciding(data, work):
    for size in SIZES:
        time_each_interface(f"decide, {size}", work / size, synthesize_rows(data, work, size, "test"))


def measure_scoring(data, work):
    for size in SIZES:
        flags = "--model_path", work / size, "--dataset_path", synthesize_rows(data, work, size, "test")
        time_command(f"evaluate with a report, {size}", "evaluate", *flags, "--report", work / "report.html")


def measure_long_prompts(data, work):
    """Four prompts of each length, to six layers of the decoder."""
    from finetune import Decider

    rng = random.Random(0)
    layers = 6
    texts = read_rows(data / "banking77/test.jsonl")
    flags = "--model_name_or_path", DECODER, "--decision_layer", layers, "--method", "head"
    directory = ensure_checkpoint(write_rows(work / "short.jsonl", texts[::3]), work / "six-layers", *flags)
    decider = Decider.from_pretrained(directory, compile=False)
    for length in LENGTHS:
        encoded = decider.renderer.encode([" ".join(r["input"] for r in rng.sample(texts, 900)) for _ in range(4)])
        rows = [
            {"input": "".join(decider.renderer.decode(ids[:length])), "label": n % 2} for n, ids in enumerate(encoded)
        ]
        path = write_rows(work / "long.jsonl", rows)
        time_each_interface(f"{length} tokens", directory, path)
        output, _, peak = run_python("-c", PEER_SCRIPT, DECODER, path, layers)
        print_row(f"{length} tokens, transformers", seconds=float(output), peak_mb=round(peak))


def measure_agents(data, work):
    calls, runs = read_rows(data / "tool-calls/bfcl.jsonl"), read_rows(data / "trajectories/tau_retail.jsonl")
    for size, (count, _) in SIZES.items():
        rows = write_rows(work / "calls.jsonl", [calls[n % len(calls)] for n in range(count)])
        time_command(f"validate, {size}", "validate", rows)
        attempt = {"model": "small", "cost": 1, "baseline_cost": 2}
        rows = [attempt | {"task_type": f"type {n % 20}", "task_id": n, "passed": n % 19 > 0} for n in range(count)]
        time_command(f"approve, {size}", "approve", write_rows(work / "attempts.jsonl", rows))
        rows = write_rows(work / "runs.jsonl", [runs[n % len(runs)] for n in range(count // 15)])
        time_command(f"steps, {size}", "steps", rows)


if __name__ == "__main__":
    run_sections(__doc__, [measure_training, measure_deciding, measure_scoring, measure_long_prompts, measure_agents])
