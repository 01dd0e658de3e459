"""`Decider` beside the peers. Recomputation at full precision counts in our time."""

import logging
import os
import random
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import torch
from common import (
    DECODER,
    ENCODER,
    ENCODER_BACKENDS,
    ensure_checkpoint,
    get_split_paths,
    print_row,
    read_rows,
    run_encoder_peer,
    run_finetune,
    run_python,
    run_sections,
    time_call,
    write_rows,
)
from peers import DEVICE, DTYPE
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune import Decider, TrainConfig, train
from finetune.inference.engines.base import FULL_PRECISION

PEER_SCRIPT = """
import sys
from sentence_transformers import SentenceTransformer
print(SentenceTransformer(sys.argv[1]).encode(sys.argv[2]).argmax())
"""


def ensure_banking77(data, work, config=None):
    path = data / "banking77/train.jsonl"
    if config:
        return ensure_checkpoint(path, work / f"banking77-{config}", config)
    return ensure_checkpoint(path, work / "banking77")


def ensure_reply_checkpoint(data, work, base_model, layer):
    """A few steps on sharc give a checkpoint replies to generate and margins. Speed does not depend on its quality."""
    path = write_rows(work / "replies.jsonl", read_rows(data / "sharc/train.jsonl")[:520])
    flags = "--model_name_or_path", base_model, "--decision_layer", layer, "--max_steps", 10, "--held_out_share", 0.25
    return ensure_checkpoint(path, work / f"replies-{base_model.rpartition('/')[2]}", *flags)


def measure_throughput(data, work):
    """banking77's test set from text to label, and one row at a time. The peer only embeds."""
    train_rows, test_rows = map(read_rows, get_split_paths(data, "banking77"))
    texts = [row["input"] for row in test_rows]

    def print_result(name, seconds, latencies):
        p50, p99 = 1000 * np.percentile(latencies, [50, 99])
        print_row(name, rows_per_second=round(len(texts) / seconds), p50_ms=p50, p99_ms=p99)

    for config, is_compiled in ((None, True), (None, False), ("fast", True), ("fast", False)):
        decider = Decider.from_pretrained(ensure_banking77(data, work, config), compile=is_compiled)
        decider.decide_batch([row["input"] for row in train_rows[::25]])
        seconds = min(time_call(decider.decide_batch, texts)[1] for _ in range(2))
        name = f"{config or 'default'}, {decider.path.name}, {'compiled' if is_compiled else 'uncompiled'}"
        print_result(name, seconds, [time_call(decider.decide, text)[1] for text in texts[::10]])
    for backend in ENCODER_BACKENDS:
        result = run_encoder_peer("time_encoding", work, backend != "torch", backend=backend, texts=texts)
        print_result(f"MiniLM, {backend}, batch {result['batch_size']}", result["seconds"], result["latencies"])


def measure_contention(data, work):
    """A decision and a training step, idle and then with half the cores busy."""
    texts = [row["input"] for row in read_rows(data / "banking77/test.jsonl")[::10]]
    rows = read_rows(data / "banking77/train.jsonl")[::20]
    deciders = {
        "encoder decision": Decider.from_pretrained(ensure_banking77(data, work), compile=True),
        "decoder decision": Decider.from_pretrained(ensure_reply_checkpoint(data, work, DECODER, 8), compile=True),
    }
    options = {"output_dir": str(work / "contention"), "overwrite_output_dir": True, "decision_layer": 6}

    def time_workloads():
        milliseconds = {
            name: 1000 * np.mean([time_call(decider.decide, text)[1] for text in texts])
            for name, decider in deciders.items()
        }
        for name, base_model in (("encoder step", ENCODER), ("decoder step", DECODER)):
            config = TrainConfig(rows, model_name_or_path=base_model, trainer={"max_steps": 40}, **options)
            milliseconds[name] = 1000 * train(config).training["seconds"] / 40
        return milliseconds

    idle = time_workloads()
    command = [sys.executable, "-c", "while True: pass"]
    processes = [subprocess.Popen(command) for _ in range(max(1, os.process_cpu_count() // 2))]
    try:
        busy = time_workloads()
    finally:
        for process in processes:
            process.kill()
    for name in idle:
        print_row(name, idle_ms=idle[name], busy_ms=busy[name], ratio=busy[name] / idle[name])


def measure_cache(data, work):
    """contractnli's 17 questions on a contract, one call at a time."""
    train_path, test_path = get_split_paths(data, "contractnli")
    sample_path = write_rows(work / "contracts.jsonl", read_rows(train_path)[: 17 * 12])
    flags = "--model_name_or_path", DECODER, "--method", "head", "--decision_layer", 8
    directory = ensure_checkpoint(sample_path, work / "contractnli", *flags)
    rows = read_rows(test_path)
    for cache_mb in (512, 0):
        decider = Decider.from_pretrained(directory, cache_mb=cache_mb, compile=True)
        decider.decide_batch(rows[-17:])
        seconds = sum(time_call(decider.decide, row)[1] for row in rows[: 17 * 2]) / 2
        print_row(f"cache_mb {cache_mb}, {decider.path.name}", seconds_per_contract=seconds)


def measure_replies(data, work):
    """A decision and exactly 32 reply tokens, on sharc rules that are not cached. gpt2 runs through transformers."""
    rows = list({row["instruction"]: row for row in read_rows(data / "sharc/test.jsonl")}.values())[:41]
    templates = {DECODER: "<|im_start|>user\n{instruction}\n{input}<|im_end|>", "gpt2": "{instruction}\n{input}"}
    for base_model, template in templates.items():
        compare_generation(ensure_reply_checkpoint(data, work, base_model, 8), base_model, rows, template)


@torch.inference_mode()
def compare_generation(directory, base_model, rows, template):
    tokenizer = AutoTokenizer.from_pretrained(base_model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(base_model, dtype=DTYPE).to(DEVICE)
    decider = Decider.from_pretrained(directory, compile=True)
    decider.generator.allowed_token_mask[decider.renderer.format.eos] = False
    decider.checkpoint.architecture.reply_labels[:] = [*decider.labels]
    decider.scorer.detector = None  # an abstention has no reply
    logging.getLogger("finetune").setLevel(logging.ERROR)

    def generate_replies(rows):
        texts = sorted((template.format_map(row) for row in rows), key=len)
        tokens = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        tokenizer.batch_decode(model.generate(**tokens, min_new_tokens=32, max_new_tokens=32, do_sample=False))

    runners = partial(decider.decide_batch, reply=True, max_new_tokens=32), generate_replies
    for runner in runners:
        runner(rows[:1])
    for name, batches in {"one at a time": [[row] for row in rows[1:9]], "32 together": [rows[9:]]}.items():
        row_count = sum(map(len, batches))
        ours, peer = (1000 * sum(time_call(runner, batch)[1] for batch in batches) / row_count for runner in runners)
        print_row(f"{base_model.rpartition('/')[2]}, {name}", ours_ms=ours, generate_ms=peer, speedup=peer / ours)


def measure_agreement(data, work):
    """Test decisions that equal full precision's, and probabilities in a shuffled batch against each row alone."""
    texts = [row["input"] for row in read_rows(data / "banking77/test.jsonl")]
    random.Random(0).shuffle(texts)
    for config in (None, "fast"):
        decider = Decider.from_pretrained(ensure_banking77(data, work, config), compile=True)
        prompts = decider.render_requests(texts)
        exact = decider.scorer.compute_scores(prompts, FULL_PRECISION).logits.argmax(1)
        unchecked = decider.scorer.compute_scores(prompts, decider.path).logits.argmax(1)
        scores, is_rerun = decider.compute_scores(prompts)
        pairs = zip(decider.decide_batch(texts[:300]), map(decider.decide, texts), strict=False)
        print_row(
            f"{config or 'default'}, {decider.path.name}",
            agreement=100 * np.mean(scores.logits.argmax(1) == exact),
            recomputed=100 * is_rerun.mean(),
            without_margin_check=100 * np.mean(unchecked == exact),
            largest_batch_effect=max(abs(batched.confidence - alone.confidence) for batched, alone in pairs),
        )


def measure_memory(data, work):
    """Resident memory over 100,000 distinct requests."""
    decider = Decider.from_pretrained(ensure_banking77(data, work, "fast"), compile=True)
    texts = [row["input"] for row in read_rows(data / "banking77/test.jsonl")]
    for end in range(100, 100_001, 100):
        decider.decide_batch([f"{texts[number % len(texts)]} {number}" for number in range(end - 100, end)])
        if end in (20_000, 100_000):
            print_row(f"after {end:,} requests", resident_mb=psutil.Process().memory_info().rss >> 20)


def measure_command_line(data, work):
    text = "My card has not arrived"
    commands = {
        "finetune decide": partial(run_finetune, "decide", "--model_path", ensure_banking77(data, work), text),
        "a sentence-transformers script": partial(run_python, "-c", PEER_SCRIPT, ENCODER, text),
    }
    for name, command in commands.items():
        print_row(name, seconds=min(command().seconds for _ in range(3)))


if __name__ == "__main__":
    speed_sections = [measure_throughput, measure_contention, measure_cache, measure_replies, measure_command_line]
    run_sections(__doc__, [*speed_sections, measure_agreement, measure_memory])
