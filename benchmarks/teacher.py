"""The teacher loop on banking77, with a loopback teacher that returns the data set's labels."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from common import (
    ENCODER,
    evaluate_checkpoint,
    print_row,
    read_rows,
    run_finetune,
    run_sections,
    train_checkpoint,
    write_rows,
)
from sklearn.linear_model import LogisticRegression

from finetune import Cascade, Decider, Embedder
from finetune.schema.protocol import Protocol
from finetune.teacher.selection import rank_by_margin
from finetune.utils.sanitize import sanitize_text

HEAD_FLAGS = ("--model_name_or_path", ENCODER, "--method", "head")
TEACHER_CALL_COUNT = 4000
SEEDS = range(3)


def load_split(data, split):
    return [{"input": row["input"], "label": row["output"]} for row in read_rows(data / "banking77" / f"{split}.jsonl")]


def list_labels(rows):
    return sorted({row["label"] for row in rows})


@contextmanager
def run_teacher(rows):
    """Yield the URL of an OpenAI-compatible server that knows the label of each of `rows`."""
    labels = {sanitize_text(row["input"]): row["label"] for row in rows}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            label = labels[json.loads(body["messages"][-1]["content"])["input"]]
            message = {"role": "assistant", "content": json.dumps({"decision": label[1:-1]})}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def train_from_teacher(rows, directory):
    """Label a random sample of `rows` with `finetune label`, and train a checkpoint on the result."""
    pool = write_rows(directory.with_suffix(".pool.jsonl"), [{"input": row["input"]} for row in rows])
    labelled = directory.with_suffix(".labelled.jsonl")
    with run_teacher(rows) as url:
        paths = ("--dataset_path", pool, "--output_file", labelled)
        budget = ("--max_rows", TEACHER_CALL_COUNT)
        run_finetune("label", *paths, *budget, "--teacher", url, "--decision_token", *list_labels(rows))
    train_checkpoint(labelled, directory, *HEAD_FLAGS, "--min_precision", 0.95)
    return Decider.from_pretrained(directory, compile=False)


def cache_decisions(decider, rows):
    """Run the model once on `rows`, for all the replays."""
    texts = [sanitize_text(row["input"]) for row in rows]
    decisions = dict(zip(texts, decider.decide_batch(texts), strict=True))
    decider.decide_batch = lambda batch: [decisions[row.input] for row in batch]


def replay_traffic(decider, rows, protocol, **options):
    """Send `rows` through a cascade, eight at a time."""
    with run_teacher(rows) as url, Cascade(decider, url, protocol=protocol, **options) as cascade:
        batches = [[row["input"] for row in rows[start : start + 8]] for start in range(0, len(rows), 8)]
        decisions = [decision for batch in batches for decision in cascade.decide_batch(batch)]
    is_local = np.array([decision.source == "local" for decision in decisions])
    agrees = np.array([decision.label == row["label"] for decision, row in zip(decisions, rows, strict=True)])
    return {
        "local_rate": is_local.mean(),
        "local_agreement": agrees[is_local].mean(),
        "client_agreement": agrees.mean(),
        "is_forwarding_all": cascade.get_statistics().is_forwarding_all,
    }


def measure_takeover(data, work):
    """The local rate and agreement on the test set, after 4,000 teacher calls."""
    decider = train_from_teacher(load_split(data, "train"), work / "takeover")
    test_rows = load_split(data, "test")
    cache_decisions(decider, test_rows)
    random.Random(0).shuffle(test_rows)
    print_row("no sampling", **replay_traffic(decider, test_rows, None, teacher_sample_rate=0))
    print_row("default sampling", **replay_traffic(decider, test_rows, None, seed=0))


def measure_drift(data, work):
    """Half of the traffic is of intents that the checkpoint was not trained on."""
    train_rows = load_split(data, "train")
    labels = list_labels(train_rows)
    seen_labels = set(random.Random(0).sample(labels, len(labels) // 2 + 1))
    decider = train_from_teacher([row for row in train_rows if row["label"] in seen_labels], work / "drift")
    protocol = Protocol.from_labels(labels)
    test_rows = load_split(data, "test")
    cache_decisions(decider, test_rows)
    for seed in SEEDS:
        random.Random(seed).shuffle(test_rows)
        print_row(f"seed {seed}", **replay_traffic(decider, test_rows, protocol, seed=seed))
    print_row("no sampling", **replay_traffic(decider, test_rows, protocol, teacher_sample_rate=0))


def embed_split(data, work, split):
    rows = load_split(data, split)
    path = work / f"banking77-{split}.npy"
    if not path.exists():
        np.save(path, Embedder.from_pretrained(ENCODER, compile=False).encode([row["input"] for row in rows]))
    return np.load(path), np.array([row["label"] for row in rows])


def count_labels_for_accuracy(train_split, test_split, seed, is_active, accuracy=0.9, round_size=250):
    """Label 500 random rows and then `round_size` per round. Interpolate where test accuracy reaches `accuracy`."""
    features, labels = train_split
    order = np.random.default_rng(seed).permutation(len(labels))
    label_count = 500
    previous_accuracy = 0
    while label_count < len(labels):
        labelled, pool = order[:label_count], order[label_count:]
        classifier = LogisticRegression(alpha=1 / 30).fit(features[labelled], labels[labelled])
        current_accuracy = classifier.score(*test_split)
        if current_accuracy >= accuracy:
            return round(
                label_count - round_size * (current_accuracy - accuracy) / (current_accuracy - previous_accuracy)
            )
        if is_active:
            probabilities = classifier.predict_proba(features[pool])
            top_two = np.argsort(probabilities)[:, -2:]
            margins = np.diff(np.take_along_axis(probabilities, top_two, 1))[:, 0]
            boundaries = [tuple(sorted(pair)) for pair in top_two.tolist()]
            order[label_count:] = pool[rank_by_margin(list(zip(margins, boundaries, strict=True)))]
        previous_accuracy = current_accuracy
        label_count += round_size
    return label_count


def measure_selection(data, work):
    """The labels needed for 90% accuracy, with `label`'s ranking and a logistic regression on frozen embeddings."""
    train_features, train_labels = embed_split(data, work, "train")
    test_features, test_labels = embed_split(data, work, "test")
    mean = train_features.mean(0)
    splits = (train_features - mean, train_labels), (test_features - mean, test_labels)
    for seed in SEEDS:
        selected_count = count_labels_for_accuracy(*splits, seed, is_active=True)
        random_count = count_labels_for_accuracy(*splits, seed, is_active=False)
        print_row(f"seed {seed}", selected=selected_count, random=random_count, ratio=selected_count / random_count)


def measure_audit(data, work):
    """The precision of the top rows of `finetune audit`, with 5% of the labels flipped at random."""
    rows = load_split(data, "train")
    labels = list_labels(rows)
    rng = random.Random(0)
    flipped_indices = rng.sample(range(len(rows)), len(rows) // 20)
    for index in flipped_indices:
        rows[index]["label"] = rng.choice([label for label in labels if label != rows[index]["label"]])
    dataset = write_rows(work / "flipped.jsonl", rows)
    output, seconds, memory = run_finetune(
        "audit", "--dataset_path", dataset, "--max_rows", len(flipped_indices), "--json"
    )
    listed_indices = {json.loads(line)["line"] - 1 for line in output.splitlines()}
    precision = len(listed_indices.intersection(flipped_indices)) / len(flipped_indices)
    print_row("audit", flips=len(flipped_indices), precision=precision, seconds=seconds, megabytes=memory)


def measure_continuation(data, work):
    """Adding one intent and 50 corrected rows with `--init_from`, against training from the base model."""
    rows = load_split(data, "train")
    rng = random.Random(0)
    new_label, *old_labels = rng.sample(list_labels(rows), len(list_labels(rows)))
    old_rows = [dict(row) for row in rows if row["label"] != new_label]
    for row in rng.sample(old_rows, 50):
        row["label"] = rng.choice([label for label in old_labels if label != row["label"]])
    old_test = write_rows(
        work / "old-test.jsonl", [row for row in load_split(data, "test") if row["label"] != new_label]
    )
    corrected = write_rows(work / "corrected.jsonl", rows)
    train_checkpoint(write_rows(work / "old.jsonl", old_rows), work / "old")
    print_row("before", old_intent_accuracy=evaluate_checkpoint(work / "old", old_test)["accuracy"])
    for name, flags in (("continued", ("--init_from", work / "old")), ("retrained", ())):
        seconds, _ = train_checkpoint(corrected, work / name, *flags)
        print_row(name, seconds=seconds, old_intent_accuracy=evaluate_checkpoint(work / name, old_test)["accuracy"])


if __name__ == "__main__":
    run_sections(__doc__, [measure_takeover, measure_selection, measure_audit, measure_continuation, measure_drift])
