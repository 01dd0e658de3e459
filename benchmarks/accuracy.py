"""Test accuracy on every classification set, on default settings, beside the peers. Sections are data set names.

Each cell is stored in the work directory, so a stopped run continues. Delete a cell's file to measure it again.
"""

import json
import os

from common import create_parser, evaluate_checkpoint, get_split_paths, print_row, read_rows, run_peer, train_checkpoint

from finetune.stats.bounds import compute_interval

SETS = ["triage", "when2call", "bfcl-relevance", "contractnli", "sharc", "cdconv", "ocnli"]
SYSTEMS = ["majority", "tfidf", "minilm", "sequence_classifier", "ours"]


def run_system(system, train_path, test_path, work):
    if system != "ours":
        return run_peer(system, train_path, test_path, work)
    start_seconds = sum(os.times()[2:4])
    train_checkpoint(train_path, work / system)
    return {"core_seconds": sum(os.times()[2:4]) - start_seconds} | evaluate_checkpoint(work / system, test_path)


def format_cell(system, train_path, test_path, work):
    """Accuracy, its 95% interval with the rows taken as independent, and the CPU time of training."""
    if not (result_path := work / f"{system}.json").exists():
        work.mkdir(parents=True, exist_ok=True)
        result_path.write_text(json.dumps(run_system(system, train_path, test_path, work)))
    result = json.loads(result_path.read_text())
    low, high = compute_interval(result["accuracy"], len(read_rows(test_path)))
    cell = f"{100 * result['accuracy']:.1f} ({100 * low:.0f} to {100 * high:.0f})"
    return cell + (f", {result['core_seconds'] / 60:.1f} min" if "core_seconds" in result else "")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--systems", nargs="+", default=SYSTEMS, choices=SYSTEMS)
    options = parser.parse_args()
    for name in options.sections or SETS:
        paths = *get_split_paths(options.data, name), options.work / "accuracy" / name
        print_row(name, **{system: format_cell(system, *paths) for system in options.systems})
