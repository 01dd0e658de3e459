"""Run every CPU benchmark in turn, and print the tables of docs/benchmarks.md. Sections are script names.

A script's output is stored in the work directory, so a stopped run continues. Delete that file to measure it again.
"""

import platform
import subprocess
import sys
from importlib.metadata import version

import torch
from common import BENCHMARK_DIRECTORY, create_parser

SCRIPTS = (
    "few_rows training abstention questions guarantees teacher inference prefill serving scale retrieval supervision "
    "gates accuracy"
)

if __name__ == "__main__":
    options = create_parser(__doc__).parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    capabilities = torch.cpu.get_capabilities()
    print(f"{capabilities.get('cpu_name')}, {torch.get_num_threads()} threads, Python {platform.python_version()},")
    print(", ".join(f"{name} {version(name)}" for name in ("decision-tokens", "torch", "transformers")))
    failed_scripts = []
    for name in options.sections or SCRIPTS.split():
        output_path = options.work / f"{name}.md"
        if not output_path.exists():
            command = [sys.executable, BENCHMARK_DIRECTORY / f"{name}.py", "--data", options.data]
            result = subprocess.run([*command, "--work", options.work], stdout=subprocess.PIPE)
            if result.returncode:
                failed_scripts.append(name)
                output_path = output_path.with_suffix(".partial.md")
            output_path.write_bytes(result.stdout)
        print(f"\n## {name}\n{output_path.read_text(encoding='utf-8')}", flush=True)
    sys.exit(f"failed: {', '.join(failed_scripts)}" if failed_scripts else 0)
