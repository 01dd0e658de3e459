"""Abstention rates of a ten-intent model on familiar and unfamiliar text, and the demo model's wrong confirmations."""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from few_rows import draw_rows, read_rows

from finetune import Decider, TrainConfig, train

TEXTS = Path(__file__).with_name("texts")
OTHER_SETS = ("sharc", "triage", "when2call", "bfcl-relevance", "contractnli", "cdconv", "ocnli")


def read_texts(name):
    return (TEXTS / name).read_text(encoding="utf-8").splitlines()


def measure_detector_overhead(decider, texts):
    """Alternate the two settings for each text, so that a drift in the machine's speed cancels."""
    detector = decider.scorer.detector
    seconds = {True: [], False: []}
    for index, text in enumerate(texts):
        for is_enabled in (True, False) if index % 2 else (False, True):
            decider.scorer.detector = detector if is_enabled else None
            start_time = time.perf_counter()
            decider.decide(text)
            seconds[is_enabled].append(time.perf_counter() - start_time)
    decider.scorer.detector = detector
    return np.median(np.divide(seconds[True], seconds[False])) - 1


def measure_intents(data, seed):
    rng = random.Random(seed)
    train_rows, test_rows = (read_rows(data / "banking77" / f"{split}.jsonl") for split in ("train", "test"))
    labels = rng.sample(sorted({row["output"] for row in train_rows}), 10)
    other_rows = [row for name in OTHER_SETS for row in read_rows(data / name / "test.jsonl")[:40]]
    inputs = {
        "its own test rows": [row["input"] for row in test_rows if row["output"] in labels],
        "gibberish": read_texts("out_of_scope.txt")[:100],
        "the other data sets": [row["input"] for row in other_rows],
        "the other 67 intents": rng.sample([row["input"] for row in test_rows if row["output"] not in labels], 500),
    }
    with tempfile.TemporaryDirectory() as directory:
        train(TrainConfig(draw_rows([row for row in train_rows if row["output"] in labels], 35, seed), output_dir=directory))
        decider = Decider.from_pretrained(directory, truncate=True, compile=False)
        rates = {name: np.mean([item.abstained for item in decider.decide_batch(texts)]) for name, texts in inputs.items()}
        return rates | {"added latency": measure_detector_overhead(decider, inputs["its own test rows"][:150])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--demo", help="the checkpoint of `make demo`")
    parser.add_argument("--draws", type=int, default=3)
    options = parser.parse_args()
    print("| measure | percent |\n| --- | --- |")
    if options.data:
        draws = [measure_intents(options.data, seed) for seed in range(options.draws)]
        for name in draws[0]:
            print(f"| ten intents: {name} | {100 * np.mean([draw[name] for draw in draws]):.1f} |", flush=True)
    if options.demo:
        decider = Decider.from_pretrained(options.demo, compile=False)
        for name in ("out_of_scope.txt", "negated_requests.txt"):
            rate = np.mean([decision.matches("CONFIRM") for decision in decider.decide_batch(read_texts(name))])
            print(f"| demo: confirmed lines of {name} | {100 * rate:.1f} |")


if __name__ == "__main__":
    main()
