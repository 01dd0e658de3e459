"""Convert recorded runs to training rows for a supervisor's screen, and print them as JSONL."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from finetune.cli.options import Parser


@dataclass
class Options:
    file: str = ""


def run_command(argv: Sequence[str]) -> int:
    parser = Parser("steps", __doc__, Options)
    parser.add_argument("file", metavar="FILE", help="rows of task, steps, success and optionally mistake_step")
    options = parser.parse_options(argv, Options)
    from finetune.agents.supervision.recorded import read_step_rows

    for row in list(read_step_rows(options.file)):  # validate every run before printing any row
        print(json.dumps(row))
    return 0
