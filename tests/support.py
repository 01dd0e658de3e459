"""Tiny random models, synthetic rows, and the transformers forward pass that every engine is compared with."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, TokenizersBackend

from finetune import Decision, TrainConfig, train
from finetune.checkpoint.format import WEIGHTS

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "datasets"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

WORDS = {"CONFIRM": "yes fine good sure", "REJECT": "never bad stop wrong", "QUERY_MORE": "maybe which what unclear"}
FILLER = "the a of order tool file user request it this that then please now with for"
REPLIES = {"REJECT": "I refuse that", "QUERY_MORE": "Which one do you mean?"}
TEMPLATE = (
    "<|start|>system\nToday is {{ strftime_now('%d %b %Y') }}<|end|>\n"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
)
ARCHITECTURES = {
    "llama": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 2.0,
            "rope_theta": 1e4,
            "original_max_position_embeddings": 512,
        }
    },
    "mistral": {"sliding_window": 8},
    "qwen2": {"vocab_size": 512},  # with spare rows
    "qwen3": {"head_dim": 32},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt2": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "recurrent_gemma": {"lru_width": 64, "attention_window_size": 8},
}
# The largest error in a score, as a share of the scores' spread.
TOLERANCES = {"full": 1e-3, "bf16": 0.1, "int8-prefill": 0.15, "int8": 0.2, "nf4-prefill": 1.2, "nf4": 1.5}


def make_text(rng, label, filler=6):
    words = rng.choices(FILLER.split(), k=rng.randint(1, filler)) + rng.choices(WORDS[label].split(), k=2)
    return " ".join(rng.sample(words, len(words)))


def make_rows(count, seed=0, replies=False, instructions=1):
    rng, rows = random.Random(seed), []
    for index in range(count):
        label = list(WORDS)[index % 3]
        output = f"[{label}]\n{REPLIES[label]}" if replies and label in REPLIES else f"[{label}]"
        instruction = f"Decide on rule {rng.randrange(instructions)}."
        rows.append({"instruction": instruction, "input": make_text(rng, label), "output": output})
    return rows


def make_mixed_requests(count, seed=0):
    """Short and long, with shared, nested and missing instructions, on both sides of the chunk size."""
    rng = random.Random(seed)
    long = " ".join(rng.choices(FILLER.split(), k=280))
    instructions = ["", "Decide on rule 1.", long, long[: len(long) // 2]]
    starts = ["", "", "", long[:700] + " "]
    return [
        {
            "instruction": rng.choice(instructions),
            "input": rng.choice(starts) + make_text(rng, rng.choice(list(WORDS)), 40),
        }
        for _ in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def create_base_model(directory, architecture, seed=0, **overrides):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    corpus = [f" {text}" for text in (*WORDS.values(), FILLER, *REPLIES.values())] * 3
    options = {"special_tokens": ["<|start|>", "<|end|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=380, show_progress=False, **options))
    backend.add_tokens(["<think>"])
    tokenizer = TokenizersBackend(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE
    )
    sizes = {
        "vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024,
        "initializer_range": 0.08, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None,
    }  # fmt: skip
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **sizes | ARCHITECTURES[architecture] | overrides)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms of 1 and biases of 0 would hide a path that forgot them
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


ENCODERS = {
    "bert": {},
    "roberta": {"pad_token_id": 2},
    "xlm-roberta": {"pad_token_id": 2},
    "mpnet": {"pad_token_id": 1},
    "distilbert": {"hidden_dim": 128},
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 1, "bos_token_id": 0, "eos_token_id": 1},
}


def create_encoder(directory, architecture):
    """A tiny random encoder with a word-level vocabulary."""
    words = " ".join(["[CLS] [SEP] [PAD] [UNK]", *WORDS.values(), FILLER, "query"]).split()
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 1)]
    )
    special = {"cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]", "unk_token": "[UNK]"}
    sizes = {
        "vocab_size": len(words), "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3,
        "num_attention_heads": 4, "max_position_embeddings": 130, "initializer_range": 0.08, "pad_token_id": 2,
    }  # fmt: skip
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(architecture, **sizes | ENCODERS[architecture])).save_pretrained(
        directory
    )
    TokenizersBackend(tokenizer_object=backend, **special).save_pretrained(directory)
    return directory


def run_training(base, directory, rows, trainer=None, **options):
    dataset = write_jsonl(directory.with_suffix(".jsonl"), rows)
    trainer = {"max_steps": 6, "per_device_train_batch_size": 8, "disable_tqdm": True} | (trainer or {})
    paths = {"dataset_path": str(dataset), "output_dir": str(directory), "model_name_or_path": str(base)}
    return train(
        TrainConfig(
            **paths, **{"decision_layer": 2, "word_scores": False, "out_of_scope": False} | options, trainer=trainer
        )
    )


class Reference:
    """Stock transformers in fp32, one row at a time, with the checkpoint's tensors applied by hand."""

    @torch.no_grad()
    def __init__(self, checkpoint):
        self.checkpoint, weights = checkpoint, load_file(checkpoint.get_file_path(WEIGHTS))
        self.lm = AutoModelForCausalLM.from_pretrained(
            checkpoint.base.get_directory(), dtype=torch.float32, attn_implementation="eager"
        )
        ids = checkpoint.prompt_format.new_ids
        self.lm.resize_token_embeddings(max(max(ids) + 1, self.lm.config.vocab_size), mean_resizing=False)
        self.lm.get_input_embeddings().weight[ids] = weights["token_rows"]
        for name, parameter in self.lm.named_parameters():
            parameter.copy_(weights.get(name, parameter))
            if name.endswith(".weight") and (down := name.replace(".weight", ".lora_A.weight")) in weights:
                delta = 2 * weights[down.replace("lora_A", "lora_B")].float() @ weights[down].float()
                parameter += delta.T if self.lm.config.model_type == "gpt2" else delta
        self.head = {name.removeprefix("head."): value for name, value in weights.items()}

    @torch.no_grad()
    def compute_label_logits(self, prompts):
        decoder, layer, rows = self.lm.get_decoder(), self.checkpoint.architecture.decision_layer, []
        names = ("norm", "ln_f", "embedding_norm", "final_norm")
        norm = next(getattr(decoder, name) for name in names if hasattr(decoder, name))
        for prompt in prompts:
            states = decoder(torch.tensor([prompt.ids]), output_hidden_states=True).hidden_states
            hidden = states[layer][0] if layer == len(states) - 1 else norm(states[layer][0])
            rows.append(self.apply_head(hidden[-1], hidden[-1 - len(prompt.input_ids) : -1]))
        return torch.stack(rows).numpy()

    def apply_head(self, decision, inputs):
        """The head's formulas, written out from its stored tensors."""
        head, features, bias_scale = self.head, decision, 1
        if self.checkpoint.architecture.head == "pooled":
            inputs = (inputs - head["standardize_tokens.mean"]) * head["standardize_tokens.scale"]
            features = torch.cat([decision, inputs.mean(0), (inputs @ head["projection"]).amax(0)])
        else:
            bias_scale = decision @ head["standardize.mean"] / head["standardize.mean"].square().sum()
        standardized = (features - bias_scale * head["standardize.mean"]) * head["standardize.scale"]
        return head["classifier.weight"] @ standardized + bias_scale * head["classifier.bias"]

    @torch.no_grad()
    def compute_next_token_logits(self, ids):
        return self.lm(torch.tensor([ids])).logits[0, -1].numpy()


def compute_logits(decider, prompts, precision=None):
    """The label logits at `precision`, without the margin check. By default at the decider's own."""
    return decider.scorer.compute_scores(prompts, precision or decider.path).logits


def compute_relative_error(actual, expected):
    return np.abs(actual - expected).max() / expected.std()


def stack_probabilities(decisions):
    return np.array([list(decision.probabilities.values()) for decision in decisions])


@contextmanager
def run_server(*flags, env=None):
    """A real `finetune serve` on free loopback ports. The process gains `url`, `metrics_url` and `log`."""
    command = [sys.executable, "-m", "finetune", "serve", "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen(command, stderr=log, stdout=log, env=os.environ | (env or {}))
        process.log = Path(log.name).read_text
        try:
            while not (started := re.search(r"Serving .* at (\S+)\n", process.log())):
                assert process.poll() is None, process.log()
                time.sleep(0.05)
            process.url, process.metrics_url = started[1], "".join(re.findall(r"Metrics are at (\S+)", process.log()))
            yield process
        finally:
            process.kill()
            process.wait()


@contextmanager
def reserve_closed_port():
    """An address of our own at which nothing answers."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def read_shared_rows(name):
    if not (SHARED / name).is_file():
        pytest.skip("the public data sets are not beside this checkout")
    return [json.loads(line) for line in (SHARED / name).read_bytes().splitlines()]


class StubDecider:
    """A decider that gives these labels in turn, and the last from then on. An exception among them is raised."""

    def __init__(self, *labels, known=("CONFIRM", "QUERY_MORE", "REJECT")):
        self._labels, self._known, self.requests = labels, known, []

    def decide(self, text, reply=False):
        label = self._labels[min(len(self.requests), len(self._labels) - 1)]
        self.requests.append(text)
        if isinstance(label, Exception):
            raise label
        return Decision(f"[{label}]", f"[{label}]", {f"[{name}]": float(name == label) for name in self._known})


@contextmanager
def run_chat_server(model):
    """An OpenAI-compatible address for `model(messages, tools)`, which returns the assistant's text."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, content=b"{}"):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            message = {"role": "assistant", "content": model(body["messages"], body.get("tools"))}
            self.do_GET(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
