"""Embeddings on orsharc_retrieval: each option on held-out training queries, then test scores, speed and scale."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from timeit import repeat

import numpy as np
from common import ENCODER, finetune, read, run_parts, show, write

from finetune import Embedder, Index
from finetune.checkpoint.embedding_model import find_model
from finetune.retrieval.data import read_corpus, read_queries
from finetune.retrieval.index import MRR_DEPTH, compute_ranking_metrics

PEER_SCRIPT = """
import json, sys, timeit, numpy, torch
from sentence_transformers import SentenceTransformer
bf16 = sys.argv[2] == "torch" and torch.cpu.get_capabilities().get("avx512_bf16")
model = SentenceTransformer(sys.argv[1], backend=sys.argv[2], model_kwargs={"dtype": torch.bfloat16} if bf16 else {})
texts = json.load(sys.stdin)
numpy.save(sys.argv[3], model.encode(texts))
time = lambda size: timeit.timeit(lambda: model.encode(texts, batch_size=size), number=1)
seconds, size = min((time(size), size) for size in (16, 32, 64))
print(min(seconds, time(size), time(size)), size)
"""


def get_data_flags(data, split):
    directory = data / "orsharc_retrieval"
    return "--dataset_path", directory / f"{split}.jsonl", "--corpus_path", directory / "corpus.jsonl"


def read_test_set(data):
    corpus = read_corpus(str(get_data_flags(data, "test")[3]))
    return read_queries(str(get_data_flags(data, "test")[1]), corpus), corpus


def train_model(data, directory, *flags):
    shutil.rmtree(directory, ignore_errors=True)
    output, seconds, _ = finetune("embed", "train", *get_data_flags(data, "train"), "--output_dir", directory, *flags)
    show(directory.name, seconds=seconds, held_out_mrr_by_epoch=" ".join(re.findall(r"MRR (\S+)", output)))


def options(data, work):
    """One epoch each. The terms are the corpus's 100 commonest words that the tokenizer splits."""
    tokenizer = Embedder.from_pretrained(ENCODER).tokenizer
    words = Counter(
        word for row in read(get_data_flags(data, "train")[3]) for word in re.findall(r"[a-z]{4,}", row["text"].lower())
    )
    (work / "terms.txt").write_text(
        "\n".join([w for w, _ in words.most_common() if len(tokenizer.encode_texts([w], "")[0]) > 3][:100])
    )
    terms = "--domain_terms", work / "terms.txt"
    for name, flags in {
        "plain": [],
        "freeze": ["--freeze_embeds"],
        "adaptive": ["--adaptive_temperature"],
        "eos": ["--pooling", "eos"],
        "terms": terms,
        "terms-mlm": [*terms, "--mlm_steps", 100],
    }.items():
        train_model(data, work / f"embed-{name}", "--num_train_epochs", 1, *flags)


def accuracy(data, work):
    from rank_bm25 import BM25Okapi

    if not (work / "embed").exists():
        train_model(data, work / "embed")
    queries, corpus = read_test_set(data)
    split_words = partial(re.findall, r"\w+")
    ids = np.array(list(corpus))
    bm25 = BM25Okapi([split_words(text.lower()) for text in corpus.values()])
    show(
        "BM25",
        **compute_ranking_metrics(
            queries, (ids[np.argsort(-bm25.get_scores(split_words(q.text.lower())))[:MRR_DEPTH]] for q in queries)
        ),
    )
    for model in (ENCODER, work / "embed"):
        for bits in ("none", "auto"):
            flags = "--model_path", model, "--quantize_bits", bits, "--compile", "False", "--json"
            show(
                f"{model}, {bits}",
                **json.loads(finetune("embed", "evaluate", *get_data_flags(data, "test"), *flags)[0]),
            )


def speed(data, work):
    """The test queries and the corpus, from text to vectors on the untuned model. Each figure is the best of three.

    sentence-transformers' ONNX and OpenVINO back ends need transformers 4, so PEER_PYTHON may name another Python.
    """
    queries, corpus = read_test_set(data)
    model = find_model(ENCODER)
    texts = [*(query.text for query in queries), *corpus.values()]
    ids = np.array(list(corpus))

    def report_result(name, seconds, vectors):
        order = np.argsort(-vectors[: len(queries)] @ vectors[len(queries) :].T)
        recall = compute_ranking_metrics(queries, ids[order[:, :5]])["recall_at_5"]
        show(name, texts_per_second=round(len(texts) / seconds), recall_at_5=recall)

    for name, flags in (("onnx", ()), ("onnx-int8", ("--quantize_bits", 8, *get_data_flags(data, "train")))):
        if not (work / name).exists():
            finetune("embed", "export", "--model_path", model, "--output_dir", work / name, *flags)
    for path, compiled in ((work / "onnx", False), (work / "onnx-int8", False), (model, False), (model, True)):
        encode = partial(Embedder.from_pretrained(path, compile=compiled).encode, texts)
        report_result(
            f"ours, {'torch' if path == model else path.name}, compiled {compiled}",
            min(repeat(encode, number=1, repeat=3)),
            encode(),
        )
    for backend in ("torch", "onnx", "openvino"):
        python = sys.executable if backend == "torch" else os.environ.get("PEER_PYTHON", sys.executable)
        command = [python, "-c", PEER_SCRIPT, model, backend, work / "vectors.npy"]
        output = subprocess.run(command, input=json.dumps(texts), stdout=subprocess.PIPE, text=True, check=True).stdout
        seconds, size = output.split()[-2:]
        report_result(f"stock {backend}, batch {size}", float(seconds), np.load(work / "vectors.npy"))


def scale(data, work):
    """Made-up passages of eight of the corpus's words, so that 100,000 take minutes."""
    queries, corpus = read_test_set(data)
    rng = random.Random(0)
    words = " ".join(corpus.values()).split()
    for count in (10_000, 100_000):
        rows = write(work / "passages.jsonl", ({"id": n, "text": " ".join(rng.sample(words, 8))} for n in range(count)))
        flags = "--model_path", work / "embed", "--corpus_path", rows, "--output_dir", work / "index"
        show(f"index {count}", **dict(zip(("seconds", "peak_mb"), finetune("embed", "index", *flags)[1:], strict=True)))
        _, seconds, memory = finetune("embed", "search", queries[0].text, "--index_path", work / "index")
        index = Index.load(work / "index")
        start_time = time.perf_counter()
        for query in queries[:50]:
            index.search(query.text)
        show(
            f"search {count}",
            command_seconds=seconds,
            peak_mb=memory,
            ms_a_query=20 * (time.perf_counter() - start_time),
        )


if __name__ == "__main__":
    run_parts(__doc__, [options, accuracy, speed, scale])
