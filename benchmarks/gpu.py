"""Inference and training on one GPU, against transformers at the same depth: `python benchmarks/gpu.py --data DIR`.

The weights are random, at the shapes of published models, except in the `agreement` part.
`--device cpu --sizes tiny` rehearses the script without a GPU.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
import traceback
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from common import DECODER, print_row, read_rows, write_rows
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from finetune import Decider, TrainConfig, train
from finetune.calibration.calibrate import calibrate
from finetune.inference.engines.base import FULL_PRECISION, PRECISION_CONFIGS
from finetune.model.cuda_training import MIN_STEPS_FOR_COMPILING, enable_cuda_training
from finetune.model.decision_model import DecisionModel
from finetune.model.device import DevicePrecisions
from finetune.model.heads import create_head
from finetune.model.lora import add_lora
from finetune.model.packing import Example
from finetune.text.tokenization import Prompt

SHAPE_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "tiny": ("llama", 64, 128, 2, 4, 2, 49_152),
    "135M": ("llama", 576, 1536, 30, 9, 3, 49_152),  # SmolLM2-135M
    "1.7B": ("llama", 2048, 8192, 24, 32, 32, 49_152),  # SmolLM2-1.7B
    "7B": ("qwen2", 3584, 18_944, 28, 28, 4, 152_064),  # Qwen2.5-7B
}
TRAINING_BATCH_SIZES = {"banking77": 32, "sharc": 16}
LORA_RANK, LABEL_COUNT = 16, 77
SMALL_GPU_BYTES = 23 * 2**30  # What is free on a 24 GB card.


class Benchmark:
    def __init__(self, options, work_directory):
        self.options = options
        self.work_directory = work_directory
        self.device = torch.device(options.device)
        self.is_cuda = self.device.type == "cuda"
        self.dtype = DevicePrecisions(self.device, 4096).fast_float if self.is_cuda else torch.float32
        self.batch_shapes = ((1, 128), (32, 512)) if self.is_cuda else ((1, 16), (4, 32))
        self.tokenizer = AutoTokenizer.from_pretrained(options.model)
        self.save_base_model = cache(self._save_base_model)

    def measure_inference(self, size):
        """Milliseconds for a batch of new token ids, from host to host, without tokenization or recomputation."""
        directory = self.train_checkpoint(size, self.save_base_model(size), self.read_rows("banking77", 200))
        calibration_path = write_rows(
            self.work_directory / "calibration.jsonl", self.read_rows("banking77", 200, "test")
        )
        start_time = time.perf_counter()
        calibrate(str(directory), str(calibration_path), device=self.options.device)
        calibration_seconds = time.perf_counter() - start_time
        self.release_memory()
        start_time = time.perf_counter()
        decider = Decider.from_pretrained(directory, device=self.options.device)
        decider.warm_up()
        engine, prompt_format = decider.engine, decider.checkpoint.prompt_format
        print_row(
            size,
            engine=type(engine).__name__,
            load_s=time.perf_counter() - start_time,
            calibration_s=calibration_seconds,
            calibration_rows=decider.checkpoint.calibration.row_count,
        )

        def run_engine(precision, rows):
            prefix_ids = tuple(prompt_format.prefix_ids)
            prompts = [Prompt(prefix_ids, (), tuple(row[1:]), prompt_format.decision) for row in rows]
            return engine.compute_head_logits(prompts, precision, ())

        timings = {}
        for precision in map(PRECISION_CONFIGS.get, ("full", "bf16", "int8-prefill")):
            engine.prepare_weights(precision)
            timings[precision.name] = [
                self.time_batches(partial(run_engine, precision), *shape) for shape in self.batch_shapes
            ]
        decider = engine = None
        self.release_memory()
        model = self.create_model(AutoModel, size).eval().requires_grad_(False)
        timings |= self.time_transformers(model)
        matrix_parameter_count = sum(weight.numel() for weight in model.layers.parameters() if weight.ndim == 2)
        peak_flops = self.measure_peak_flops()
        for index, (row_count, length) in enumerate(self.batch_shapes):
            for name, milliseconds in ((name, values[index]) for name, values in timings.items()):
                flops = 2e3 * matrix_parameter_count * row_count * length / milliseconds
                print_row(
                    f"{size} {row_count} x {length} {name}",
                    ms=milliseconds,
                    tflops=flops / 1e12,
                    speedup=timings["transformers"][index] / milliseconds,
                    share_of_16bit_peak=flops / peak_flops,
                )

    def time_transformers(self, model):
        def run_model(token_ids):
            return model(token_ids, use_cache=False).last_hidden_state[:, -1].float()

        def run_eagerly(rows):
            return run_model(torch.tensor(rows, device=self.device)).cpu()

        def time_graph(shape):
            static_ids = torch.zeros(shape, dtype=torch.long, device=self.device)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                output = run_model(static_ids)
            return self.time_batches(
                lambda rows: (static_ids.copy_(torch.tensor(rows)), graph.replay(), output.cpu()), *shape
            )

        timings = {"transformers": [self.time_batches(run_eagerly, *shape) for shape in self.batch_shapes]}
        if self.is_cuda:
            try:
                timings["transformers with CUDA graphs"] = list(map(time_graph, self.batch_shapes))
            except RuntimeError as error:
                print(f"transformers could not be captured: {error}")
        return timings

    def measure_peak_flops(self):
        """The rate of one large 16-bit matmul. 8-bit tensor cores are specified at twice that."""
        side = 8192 if self.is_cuda else 256
        matrix = torch.randn(side, side, device=self.device, dtype=self.dtype)
        return 2e3 * side**3 / self.time_calls(lambda _: matrix @ matrix.T, [None], 10)

    def measure_training(self, size):
        """Milliseconds for a LoRA step on all layers, with clipping and the optimizer."""
        batches = {name: self.create_batches(name, count) for name, count in TRAINING_BATCH_SIZES.items()}
        peer = self.create_model(AutoModelForSequenceClassification, size, num_labels=LABEL_COUNT)
        lora_config = LoraConfig(
            task_type="SEQ_CLS", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"
        )
        peer = get_peft_model(peer, lora_config)

        def run_peer(examples):
            rows = [torch.tensor(example.prompt.ids) for example in examples]
            token_ids = pad_sequence(rows, batch_first=True).to(self.device)
            with torch.autocast(self.device.type, self.dtype, enabled=self.is_cuda):
                return peer(input_ids=token_ids, attention_mask=token_ids != 0, use_cache=False).logits.float()

        peer_timings = self.time_steps(peer, run_peer, batches)
        peer = None
        self.release_memory()
        model = DecisionModel(self.create_model(AutoModelForCausalLM, size).requires_grad_(False))
        model.head = create_head("pooled", model.hidden_size, LABEL_COUNT).to(self.device)
        add_lora(model.lm, model.layers, LORA_RANK, 2 * LORA_RANK)
        start_time = time.perf_counter()
        step_count = MIN_STEPS_FOR_COMPILING if self.is_cuda else 1
        optimizations = enable_cuda_training(model, batches["banking77"][0], step_count)
        print_row(size, optimizations=optimizations, setup_s=time.perf_counter() - start_time)
        for name, milliseconds in self.time_steps(model, lambda examples: model(examples)[0], batches).items():
            print_row(
                f"{size} {name}", ms=milliseconds, peft_ms=peer_timings[name], speedup=peer_timings[name] / milliseconds
            )

    def time_steps(self, model, compute_logits, batches):
        parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)

        def run_step(examples):
            labels = torch.tensor([example.row_index for example in examples], device=self.device)
            cross_entropy(compute_logits(examples), labels).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return {name: self.time_calls(run_step, examples, len(examples)) for name, examples in batches.items()}

    def create_batches(self, name, batch_size):
        rows = self.read_rows(name, 6 * batch_size)
        instructions, inputs = (
            self.tokenizer([row.get(key, "") for row in rows])["input_ids"] for key in ("instruction", "input")
        )
        examples = [
            Example(Prompt((1,), tuple(instruction), (*body, 2), 3), index % LABEL_COUNT)
            for index, (instruction, body) in enumerate(zip(instructions, inputs, strict=True))
        ]
        return [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)]

    def measure_qlora(self, size):
        """Peak memory of a whole 4-bit run on 2,048-token rows, with the GPU's free memory cut to a 24 GB card's."""
        base_directory = self.save_base_model(size)
        rng = random.Random(0)
        words = [" the", " order", " card", " please", " not", " this"]  # One token each.
        rows = [{"input": "".join(rng.choices(words, k=2100)), "output": f"[L{index % 2}]"} for index in range(24)]
        ballast = torch.empty(0)
        if self.is_cuda:
            ballast_bytes = max(torch.cuda.mem_get_info()[0] - SMALL_GPU_BYTES, 0)
            ballast = torch.empty(ballast_bytes, dtype=torch.uint8, device=self.device)
            torch.cuda.reset_peak_memory_stats()
        start_time = time.perf_counter()
        self.train_checkpoint(size, base_directory, rows, quantize_bits=4, max_length=2048, truncate=True)
        peak_bytes = torch.cuda.max_memory_allocated() - ballast.nbytes if self.is_cuda else float("nan")
        print_row(f"{size} QLoRA", peak_gb=peak_bytes / 1e9, seconds=time.perf_counter() - start_time)

    def measure_agreement(self):
        """Decisions of each faster path that equal full precision's, for `--model` trained on banking77."""
        directory = self.work_directory / "agreement"
        dataset_path = write_rows(directory.with_suffix(".jsonl"), self.read_rows("banking77", 3000))
        trainer = {"max_steps": 200 if self.is_cuda else 2, "disable_tqdm": True, "use_cpu": not self.is_cuda}
        train(
            TrainConfig(
                dataset_path=str(dataset_path),
                output_dir=str(directory),
                model_name_or_path=self.options.model,
                trainer=trainer,
            )
        )
        rows = read_rows(self.options.data / "banking77/test.jsonl")[: None if self.is_cuda else 100]
        labels = {}
        for bits in ("none", "auto", 8):
            decider = Decider.from_pretrained(directory, device=self.options.device, quantize_bits=bits, compile=False)
            decisions = decider.decide_batch(rows)
            labels[bits] = np.array([decision.label for decision in decisions])
            if decider.path != FULL_PRECISION:
                print_row(
                    decider.path.name,
                    agreement=float((labels[bits] == labels["none"]).mean()),
                    recomputed=statistics.fmean(decision.rerun for decision in decisions),
                )

    def create_model(self, auto_class, size, **options):
        model_type, *values = SHAPES[size]
        shape = dict(zip(SHAPE_FIELDS.split(), values, strict=True))
        config = AutoConfig.for_model(model_type, max_position_embeddings=8192, pad_token_id=0, **shape, **options)
        torch.manual_seed(0)
        with self.device:
            return auto_class.from_config(config, dtype=self.dtype)

    def _save_base_model(self, size):
        directory = self.work_directory / f"base-{size}"
        self.create_model(AutoModelForCausalLM, size).save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)
        self.release_memory()
        return directory

    def train_checkpoint(self, size, base_directory, rows, **options):
        directory = Path(tempfile.mkdtemp(dir=self.work_directory)) / "checkpoint"
        dataset_path = write_rows(directory.with_suffix(".jsonl"), rows)
        trainer = {"max_steps": 2, "per_device_train_batch_size": 2, "disable_tqdm": True, "use_cpu": not self.is_cuda}
        train(
            TrainConfig(
                dataset_path=str(dataset_path),
                output_dir=str(directory),
                decision_layer=SHAPES[size][3],
                model_name_or_path=str(base_directory),
                word_scores=False,
                trainer=trainer,
                **options,
            )
        )
        self.release_memory()
        return directory

    def read_rows(self, name, count, split="train"):
        """A random sample, from as few labels as have enough rows, so that a small sample can train a checkpoint."""
        rows = read_rows(self.options.data / name / f"{split}.jsonl")
        labels = sorted({row["output"] for row in rows})[: max(count // 25, 8)] if name == "banking77" else None
        return random.Random(0).sample([row for row in rows if not labels or row["output"] in labels], count)

    def time_batches(self, run_batch, row_count, length):
        """Each call gets new token ids, so that none hits the prefix cache."""
        call_count = 30 if row_count == 1 else 3
        batches = np.random.default_rng().integers(10, 49_000, (2 * call_count, row_count, length)).tolist()
        return self.time_calls(run_batch, batches, call_count)

    def time_calls(self, function, arguments, call_count):
        """Return the mean milliseconds of `call_count` calls, after as many for warm-up."""
        arguments = cycle(arguments)
        for _ in ("warm-up", "measurement"):
            self.synchronize()
            start_time = time.perf_counter()
            for _ in range(call_count):
                function(next(arguments))
            self.synchronize()
        return 1e3 * (time.perf_counter() - start_time) / call_count

    def synchronize(self):
        if self.is_cuda:
            torch.cuda.synchronize()

    def release_memory(self):
        gc.collect()
        torch.cuda.empty_cache()


def main():
    part_names = ["inference", "training", "qlora", "agreement"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {' '.join(part_names)}")
    parser.add_argument("--data", type=Path, required=True, help="holds banking77/ and sharc/")
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=["135M", "1.7B", "7B"])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--model", default=DECODER, help="provides the tokenizer, and the weights for `agreement`")
    options = parser.parse_args()
    failure_count = 0
    with tempfile.TemporaryDirectory() as work_directory:
        benchmark = Benchmark(options, Path(work_directory))
        print_row("setup", device=torch.cuda.get_device_name() if benchmark.is_cuda else "cpu", torch=torch.__version__)
        for part in options.parts or part_names:
            sizes = {"agreement": [], "qlora": options.sizes[-1:]}.get(part, options.sizes)
            for arguments in [[size] for size in sizes] or [[]]:
                print("##", part, *arguments, flush=True)
                try:
                    getattr(benchmark, f"measure_{part}")(*arguments)
                except Exception:  # GPU time is too scarce to lose the remaining parts.
                    traceback.print_exc()
                    failure_count += 1
                benchmark.release_memory()
    raise SystemExit(failure_count)


if __name__ == "__main__":
    main()
