"""Prefill through all 30 layers, in tokens per second, against transformers and OpenVINO int8.

`quick` measures three small shapes. Each runner takes its best of several interleaved rounds, and each peer its best
precision and batch size. The native engine runs its default precision, with recomputation included.
"""

import logging
import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec

import torch
from common import DECODER, print_row, read_rows, run_sections, train_checkpoint, write_rows
from transformers import AutoModel

from finetune import Decider
from finetune.model.device import has_fast_bf16
from finetune.text.tokenization import Prompt

CPU = torch.device("cpu")
FULL_SHAPES = [(batch_size, length) for batch_size in (1, 32) for length in (32, 128, 512, 2048)]
QUICK_SHAPES = [(1, 32), (1, 512), (32, 32)]
PEER_TOKEN_BUDGETS = (512, 2048)


class LastHiddenState(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.model = AutoModel.from_pretrained(DECODER, dtype=dtype).eval()

    def forward(self, input_ids):
        return self.model(input_ids, use_cache=False).last_hidden_state[:, -1]


def load_transformers_peers():
    dtypes = [torch.float32, torch.bfloat16] if has_fast_bf16(CPU) else [torch.float32]
    return [LastHiddenState(dtype) for dtype in dtypes]


def load_openvino_peers(work_directory):
    """Return models with int8 weights: one with dynamically quantized activations, and one with bf16 if it is fast."""
    if not (find_spec("openvino") and find_spec("nncf")):
        print("OpenVINO is skipped: install the `benchmarks` extra.")
        return []
    sys.modules["openvino_telemetry"] = None  # Otherwise both libraries send usage data.
    import nncf
    import openvino

    path = work_directory / "openvino/int8.xml"
    if not path.exists():
        dynamic_shapes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
        example = (torch.ones(2, 9, dtype=torch.long),)
        program = torch.export.export(LastHiddenState(torch.float32), example, dynamic_shapes=dynamic_shapes)
        graph = openvino.convert_model(program, input=[[-1, -1]])
        nncf.set_log_level(logging.ERROR)
        with redirect_stdout(sys.stderr):  # Its progress bar would end up among the tables.
            openvino.save_model(nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_ASYM), path)
    configs = [{"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}]
    if has_fast_bf16(CPU):
        configs.append({"INFERENCE_PRECISION_HINT": "bf16"})
    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return [openvino.Core().compile_model(path, "CPU", config | threads) for config in configs]


def load_decider(data_directory, work_directory):
    directory = work_directory / "thirty-layers"
    if not (directory / "checkpoint.json").exists():
        rows = random.Random(0).sample(read_rows(data_directory / "banking77/train.jsonl"), 1500)
        options = "--model_name_or_path", DECODER, "--method", "head", "--decision_layer", 30
        train_checkpoint(write_rows(work_directory / "thirty.jsonl", rows), directory, *options)
    return Decider.from_pretrained(directory, device="cpu", compile=True, cache_mb=0)


def create_prompt(renderer, texts_by_label, rng, length):
    """Join queries of one intent. With its decision token, the prompt has `length` tokens after the template prefix."""
    (token_ids,) = renderer.encode([" ".join(rng.choices(rng.choice(texts_by_label), k=length // 4))])
    input_ids = (*token_ids[: length - 2], renderer.format.eos)
    return Prompt(tuple(renderer.format.prefix_ids), (), input_ids, renderer.format.decision)


def run_peer(model, batch_size, prompts):
    for input_ids in torch.tensor([(*prompt.input_ids, 0) for prompt in prompts]).split(batch_size):
        model(input_ids)


@torch.inference_mode()
def measure_seconds(runners, batches, round_count):
    """Return the shortest time for all of `batches`, by the name in each (name, function) pair of `runners`."""
    for _, run in runners:
        run(batches[0][:1])
    seconds = defaultdict(list)
    for _ in range(round_count):
        for name, run in runners:
            start_time = time.perf_counter()
            for prompts in batches:
                run(prompts)
            seconds[name].append(time.perf_counter() - start_time)
    return {name: min(values) for name, values in seconds.items()}


def compare_prefill(data_directory, work_directory, shapes, min_token_count, round_count):
    decider = load_decider(data_directory, work_directory)
    peers = {"transformers": load_transformers_peers(), "openvino": load_openvino_peers(work_directory)}
    texts = defaultdict(list)
    for row in read_rows(data_directory / "banking77/test.jsonl"):
        texts[row["decision_token"]].append(row["input"])
    next_prompt = partial(create_prompt, decider.renderer, list(texts.values()), random.Random(0))
    print_row("native", precision=decider.path.name, threads=torch.get_num_threads())

    rerun_flags = []
    speedups = defaultdict(list)
    for batch_size, length in shapes:
        batch_count = max(1, min_token_count // (batch_size * length))
        batches = [[next_prompt(length) for _ in range(batch_size)] for _ in range(batch_count)]
        peer_batch_sizes = {min(batch_size, max(1, budget // length)) for budget in PEER_TOKEN_BUDGETS}
        runners = [("native", lambda prompts: rerun_flags.extend(decider.compute_scores(prompts)[1]))]
        for name, models in peers.items():
            runners += [(name, partial(run_peer, model, size)) for model in models for size in peer_batch_sizes]
        seconds = measure_seconds(runners, batches, round_count)
        speeds = {name: round(batch_count * batch_size * length / value) for name, value in seconds.items()}
        print_row(f"{batch_size}x{length}", **speeds, recomputed=float(sum(rerun_flags) / len(rerun_flags)))
        rerun_flags.clear()
        for name in seconds.keys() - {"native"}:
            speedups[name].append(seconds[name] / seconds["native"])
    for name, ratios in sorted(speedups.items()):
        print_row(f"speedup over {name}", geometric_mean=statistics.geometric_mean(ratios), minimum=min(ratios))


def measure_prefill(data_directory, work_directory):
    compare_prefill(data_directory, work_directory, FULL_SHAPES, min_token_count=4096, round_count=2)


def measure_quick(data_directory, work_directory):
    compare_prefill(data_directory, work_directory, QUICK_SHAPES, min_token_count=256, round_count=2)


if __name__ == "__main__":
    run_sections(__doc__, [measure_prefill, measure_quick])
