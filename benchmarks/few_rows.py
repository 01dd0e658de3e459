"""banking77 from label names alone and from few rows, beside a frozen encoder and SetFit; and other languages."""

import numpy as np
from common import draw_rows, get_split_paths, print_row, read_rows, run_encoder_peer, run_sections, time_call

from finetune import Decider, TrainConfig, train
from finetune.schema.labels import format_label_words
from finetune.training.base_selection import MULTILINGUAL_ENCODER

DRAW_COUNT = 3
LANGUAGES = ("en", "zh", "de", "es", "fr")


def run_ours(rows, labels, test_texts, work):
    config = TrainConfig(rows or "", decision_token=labels, output_dir=str(work / "few"), overwrite_output_dir=True)
    checkpoint, seconds = time_call(train, config)
    decisions = Decider.from_pretrained(checkpoint.folder, compile=False).decide_batch(test_texts)
    return {"predicted": [decision.predicted for decision in decisions], "seconds": seconds}


def run_system(system, rows, labels, test_texts, work):
    if system == "ours":
        return run_ours(rows, labels, test_texts, work)
    return run_encoder_peer(  # a peer also gets the label names as rows
        f"train_{system}",
        work,
        needs_peer_python=system == "setfit",
        texts=[row["input"] for row in rows] + list(map(format_label_words, labels)),
        labels=[row["output"] for row in rows] + labels,
        test_texts=test_texts,
    )


def print_system(system, data, work, draw_count=DRAW_COUNT):
    train_rows, test_rows = map(read_rows, get_split_paths(data, "banking77"))
    labels = sorted({row["output"] for row in train_rows})
    test_texts = [row["input"] for row in test_rows]
    targets = np.array([row["output"] for row in test_rows])
    for rows_per_label in (3, 10) if system == "setfit" else (0, 3, 10):  # SetFit needs pairs of one label
        draws = [draw_rows(train_rows, rows_per_label, seed) for seed in range(draw_count if rows_per_label else 1)]
        results = [run_system(system, rows, labels, test_texts, work) for rows in draws]
        print_row(
            f"{system}, {rows_per_label} rows a label",
            accuracy=100 * np.mean([targets == np.array(result["predicted"], dtype=str) for result in results]),
            seconds=np.mean([result["seconds"] for result in results]),
        )


def measure_ours(data, work):
    print_system("ours", data, work)


def measure_peers(data, work):
    print_system("frozen", data, work)
    print_system("setfit", data, work, draw_count=1)


def measure_multilingual(data, work):
    """Trained on English. `translated.jsonl` has test rows as `{"label": ..., "en": ..., "zh": ...}`."""
    rows = draw_rows(read_rows(data / "banking77/train.jsonl"), 10, seed=0)
    options = {"model_name_or_path": MULTILINGUAL_ENCODER, "word_scores": False, "overwrite_output_dir": True}
    decider = Decider.from_pretrained(train(TrainConfig(rows, output_dir=str(work / "multilingual"), **options)).folder)
    translations = read_rows(data / "banking77/translated.jsonl")
    for language in LANGUAGES:
        decisions = decider.decide_batch([row[language] for row in translations])
        is_correct = [item.predicted == row["label"] for item, row in zip(decisions, translations, strict=True)]
        abstained = [decision.abstained for decision in decisions]
        print_row(language, accuracy=100 * np.mean(is_correct), abstained=100 * np.mean(abstained))


if __name__ == "__main__":
    run_sections(__doc__, [measure_ours, measure_peers, measure_multilingual])
