"""Accuracy, time and memory of training, beside the peers. Our time is the whole command; a peer's is its loop."""

import random
from statistics import mean

from common import (
    evaluate_checkpoint,
    get_split_paths,
    print_row,
    read_rows,
    run_encoder_peer,
    run_peer,
    run_sections,
    train_checkpoint,
    write_rows,
)

SFT_ROW_COUNT = 480  # TRL would need an hour for one epoch of sharc
SCORED_REPLY_COUNT = 128


def train_and_evaluate(name, data, work, *flags):
    train_path, test_path = get_split_paths(data, "banking77")
    seconds, peak_mb = train_checkpoint(train_path, work / name, *flags)
    scores = evaluate_checkpoint(work / name, test_path)
    print_row(name, accuracy=100 * scores["accuracy"], ece=scores["ece"], seconds=seconds, peak_mb=peak_mb)


def measure_banking77(data, work):
    train_and_evaluate("banking77", data, work)
    train_and_evaluate("banking77-fast", data, work, "fast")
    train_and_evaluate("banking77-head", data, work, "--method", "head")
    train_rows, test_rows = map(read_rows, get_split_paths(data, "banking77"))
    result = run_encoder_peer(
        "train_frozen",
        work,
        needs_peer_python=False,
        texts=[row["input"] for row in train_rows],
        labels=[row["output"] for row in train_rows],
        test_texts=[row["input"] for row in test_rows],
    )
    accuracy = mean(label == row["output"] for label, row in zip(result["predicted"], test_rows, strict=True))
    print_row("frozen MiniLM", accuracy=100 * accuracy, seconds=result["seconds"])


def measure_accurate(data, work):
    train_and_evaluate("banking77-accurate", data, work, "accurate")


def measure_replies(data, work):
    """sharc's follow-up questions after one epoch over the same rows, each generated for the true label."""
    from rouge_score.rouge_scorer import RougeScorer

    from finetune import Decider

    rng = random.Random(0)
    train_rows, test_rows = map(read_rows, get_split_paths(data, "sharc"))
    train_path = write_rows(work / "sft_train.jsonl", rng.sample(train_rows, SFT_ROW_COUNT))
    test_rows = rng.sample([row for row in test_rows if "\n" in row["output"]], SCORED_REPLY_COUNT)
    references = [row["output"].partition("\n")[2] for row in test_rows]

    def print_result(name, replies, seconds, peak_mb):
        scorer = RougeScorer(["rougeL"])
        rouge = mean(scorer.score(*pair)["rougeL"].fmeasure for pair in zip(references, replies, strict=True))
        print_row(name, rouge_l=rouge, rows_per_second=SFT_ROW_COUNT / seconds, peak_mb=peak_mb)

    result = run_peer("sft", train_path, write_rows(work / "sft_test.jsonl", test_rows), work)
    print_result("TRL", result["replies"], result["seconds"], result["memory_mb"])
    flags = "--num_train_epochs", 1, "--held_out_share", 0, "--per_device_train_batch_size", 8
    seconds, peak_mb = train_checkpoint(train_path, work / "sharc", *flags)
    decider = Decider.from_pretrained(work / "sharc", compile=True)
    replies = [decider.reply(row, row["decision_token"], max_new_tokens=40) for row in test_rows]
    print_result("ours", replies, seconds, peak_mb)


if __name__ == "__main__":
    run_sections(__doc__, [measure_banking77, measure_accurate, measure_replies])
