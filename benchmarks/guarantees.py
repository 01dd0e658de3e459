"""Guarantees that are certified on training rows, and their observed rates on the test set."""

import json

from common import (
    evaluate_checkpoint,
    get_split_paths,
    print_row,
    read_rows,
    run_sections,
    train_checkpoint,
    write_rows,
)

from finetune.stats.certification import format_guarantee_name


def print_guarantees(name, train_path, test_path, work, *flags):
    train_checkpoint(train_path, work / name, *flags)
    for outcome in evaluate_checkpoint(work / name, test_path)["promises"]:
        title = format_guarantee_name(*(outcome[key] for key in ("question", "label", "kind", "target")))
        print_row(f"{name}: {title}", **{key: outcome[key] for key in ("certified", "observed", "coverage")})


def merge_intents(row):
    """Merge the intents into three labels, by a word in their names."""
    label = next((word for word in ("TRANSFER", "CARD") if word in row["decision_token"]), "OTHER")
    return {"input": row["input"], "label": label}


def measure_banking77(data, work):
    paths = get_split_paths(data, "banking77")
    print_guarantees("77-intents", *paths, work, "--method", "head", "--min_precision", 0.97)
    merged_paths = [write_rows(work / f"merged-{path.name}", map(merge_intents, read_rows(path))) for path in paths]
    decisions = {"CARD": {"min_precision": 0.97}, "TRANSFER": {"max_miss_rate": 0.03}, "OTHER": None}
    (work / "merged.yaml").write_text(json.dumps({"fallback": "OTHER", "decisions": decisions}))
    print_guarantees("3-labels", *merged_paths, work, "--method", "head", "--protocol", work / "merged.yaml")


if __name__ == "__main__":
    run_sections(__doc__, [measure_banking77])
