"""Compute which task types may be delegated to each model, from measured runs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from finetune.cli.options import Parser
from finetune.utils.options import declare_option


@dataclass
class Options:
    file: str = ""
    output_file: str | None = declare_option(None, "path of the manifest to write")
    json: bool = declare_option(False, "print the approvals as JSON")


def run_command(argv: Sequence[str]) -> int:
    parser = Parser("approve", __doc__, Options)
    parser.add_argument("file", metavar="FILE", help="rows of model, task_type, task_id, passed, cost, baseline_cost")
    options = parser.parse_options(argv, Options)
    from finetune.agents.delegation import Manifest

    manifest = Manifest.from_runs(options.file)
    if options.output_file:
        manifest.save(options.output_file)
    if options.json:
        print(json.dumps(manifest.to_dict()["models"], ensure_ascii=False))
        return 0
    for model, approvals in manifest.models.items():
        for task_type, approval in approvals.items():
            if approval.approved:
                summary = (
                    f"approved. Pass rate at least {approval.lower_bound:.3f}, "
                    f"cost ratio {approval.cost_ratio or 0:.2f}."
                )
            else:
                summary = " ".join(["refused.", *approval.reasons])
            print(f"{model}, {task_type}: {summary}")
    return 0
