"""Every reader and the Hermes parser on mutated and pathological input, under time and memory limits.

A case passes if it ends in a result or an `InputError`. Exits 1 if any does not. Linux only.
"""

import argparse
import json
import logging
import os
import random
import resource
import signal
import tempfile
import time
import traceback
from pathlib import Path

from finetune import InputError, Validator
from finetune.agents.bench.tasks import SUITE_PATH, load_tasks
from finetune.agents.delegation import Manifest
from finetune.agents.supervision.recorded import read_step_rows
from finetune.data.columns import Columns
from finetune.data.rows import read_rows
from finetune.data.tool_files import load_tools
from finetune.data.validation import check_training_data
from finetune.retrieval.data import read_corpus, read_queries
from finetune.schema.protocol import Protocol
from finetune.schema.protocol_file import load_protocol
from finetune.text.toolcalls import read_calls

TIMEOUT_SECONDS = 20
MEMORY_BYTES = 2 * 2**30
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}}
CALL = {"name": "f", "arguments": {"path": "a/b"}}
HERMES = f"So <tool_call>\n{json.dumps(CALL)}\n</tool_call><tool_call>{CALL}</tool_call>"
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": HERMES, "tool_calls": [{"id": "1", "function": CALL}]},
    {"role": "user", "content": [{"type": "tool_result", "content": "ok"}]},
    {"role": "assistant", "content": "[YES]"},
]
CHOICES = {"choices": ["a"]}
ROWS = [
    {"instruction": "Is it?", "input": "Some text", "output": "[YES]\nIt is.", "decision_token": "[YES]"},
    {"messages": CHAT},
    {"tools": [TOOL], "messages": CHAT[:3], "call": CALL, "verdict": "allow"},
    {"input": {"a": 1}, "labels": {"a": "X", "b": {"X": 0.5, "Y": 0.5}, "c": True, "d": ["X"]}, "random_sample": True},
    {"instruction": "Is it?", "input": "Yes", "history": [["Hi", "Shall I?"]], "output": "[YES]"},
    {"messages": CHAT[:2], "tools": [TOOL]},
    {"prompt": CHAT[:1], "completion": CHAT[3:], "label": True},
    {"intents": [{"tag": "a", "patterns": ["Some text"]}]},
    {"data": {"text": "a"}, "annotations": [{"result": [{"type": "choices", "from_name": "a", "value": CHOICES}]}]},
    {"text": "Some text", "accept": ["a"], "answer": "accept", "_input_hash": 1},
    {"text": "Some text", "cats": {"A": 1.0, "B": 0.0}},
    "__label__a Some text\n__label__a __label__b More text\n",
    "nlu:\n- intent: a\n  examples: |\n    - Some [text](b)\n- intent: b\n  examples:\n  - text: More\n",
]
TABLE = 'A title\ntext;label\n"One; two";yes\nThree four;no\n"Five\n""six""";no\n'
PROTOCOL = "name: a\nfallback: NO\ndecisions:\n  YES: {description: Sure, min_precision: 0.9}\n  NO: [b]\n"
RUN = {"model": "m", "task_type": "t", "task_id": 1, "passed": True, "cost": 1, "baseline_cost": 2}
STEPS = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool": "f", "arguments": {}}, {"role": "tool"}]
MANY_LABELS = Protocol.from_labels(f"intent number {n}" for n in range(1000))


def read_text(path):
    return Path(path).read_text(encoding="utf-8", errors="replace")


def validate_calls(path):
    for line in filter(None, read_text(path).splitlines()):
        Validator([TOOL], allowed_folders=".").validate(line)


READERS = {
    "labelled": (
        lambda path: check_training_data(path, Columns(), None),
        [*ROWS, TABLE, json.dumps(ROWS[:3], indent=1)],
    ),
    "declared": (lambda path: check_training_data(path, Columns(), MANY_LABELS), [ROWS[0]]),
    "unlabelled": (lambda path: list(read_rows(path, Columns(), labelled=False)), [*ROWS, TABLE]),
    "hermes": (lambda path: read_calls(read_text(path)), [HERMES]),
    "validator": (validate_calls, [CALL, HERMES.replace("\n", "")]),
    "tools": (lambda path: Validator(load_tools(path)).validate(CALL), [TOOL, {"tools": [TOOL]}]),
    "protocol": (load_protocol, [PROTOCOL]),
    "tasks": (lambda path: load_tasks([path]), [read_text(SUITE_PATH)]),
    "corpus": (read_corpus, [{"id": 1, "title": "A", "text": "B"}, "id,text\n1,A rule\n"]),
    "queries": (lambda path: read_queries(path, {"1": "A"}), [{"query": "Why", "positive_ids": ["1"]}]),
    "runs": (Manifest.from_runs, [RUN]),
    "steps": (lambda path: list(read_step_rows(path)), [{"steps": STEPS, "success": False, "mistake_step": 1}]),
}
EDGE_VALUES = [
    None,
    True,
    0,
    -1.5,
    1e308,
    10**30,
    "",
    " ",
    "\ud800",
    "\0",
    "[",
    [],
    [[]],
    [None],
    {},
    {"type": []},
    CALL,
]
EDGE_BYTES = [bytes([byte]) for byte in b"\"'{}[]:,;\t\n\r\\\0\xff &*!|#-"] + [b"<tool_call>", b"</tool_call>", b"\n  "]


def replace_random_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(EDGE_VALUES)
    key, value = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    value[key] = replace_random_value(value[key], rng)
    return value


def mutate_sample(sample, rng):
    if not isinstance(sample, str):
        sample = "".join(json.dumps(replace_random_value(sample, rng)) + "\n" for _ in range(3))
        if rng.random() < 0.7:
            return sample.encode()
    data = bytearray(sample.encode())
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(len(data) + 1)
        copy_offset = rng.randrange(len(data) + 1)
        data[offset : offset + rng.choice([0, 0, 1, 9])] = rng.choice(
            [*EDGE_BYTES, b"", data[copy_offset : copy_offset + 30]]
        )
    return data


def build_yaml_aliases(depth=30):
    """YAML that doubles with each of its lists."""
    return "[" + ", ".join(["&a0 [x, x]", *(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(depth))]) + "]"


def generate_pathological_inputs(size=1_000_000):
    """Inputs on which a naive reader takes quadratic time or exponential memory, or overflows the stack."""
    count = size // 10
    for fragment in (" ", "\n", '"', ",", "[", "{", '{"a":', "{'a':", "- ", "\\", "9", "<tool_call>", "\u0301\u0316"):
        for name, text in {"alone": fragment * size, "in a field": f"a{fragment * size}b"}.items():
            row = dict.fromkeys(("prompt", "completion", "label", "anchor", "model"), text)
            yield f"{fragment!r} {name}", text if name == "alone" else json.dumps(row, ensure_ascii=False)
    yield "deep in a tag", "<tool_call>" + '{"a":' * count
    yield "deep Python in a tag", "<tool_call>{'a':" + "(" * 90_000
    yield "many tags", HERMES * (count // 10)
    yield "a long path", json.dumps(CALL | {"arguments": {"note": ["a/" * 2000 + " "] * 250, "_" * size: "a"}})
    yield "many broken objects", "{\n}\n" + '{"input": oops}\n' * count
    yield "many columns", "\n".join(",".join(f"c{row}x{n}" for n in range(count // 5)) for row in range(5))
    yield "many shapes", "".join(f'{{"instruction": "a", "key{n}": "b c"}}\n' for n in range(count))
    yield "many labels", "".join(f'{{"input": "{n}", "output": "[INTENT_NAMED_{n}]"}}\n' for n in range(count))
    yield "many duplicates", "".join(f'{{"query": "{n}", "positive": "a"}}\n' for n in range(count))
    yield "aliases", f"tools:\n  f: {{parameters: {{enum: {build_yaml_aliases()}}}}}\ntasks: []\n"
    yield "a loop of aliases", "tools: &a\n  f: {parameters: *a}\ntasks: *a\n"


def run_case(read, path, content):
    """Return a description of any exception other than `InputError`, or ""."""
    Path(path).write_bytes(content)
    try:
        read(path)
    except InputError:
        pass
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{error!r:.100} at {Path(frame.filename).name}:{frame.lineno}, on {bytes(content[:300])}"
    return ""


def run_with_limits(name, read, contents):
    """Run the cases in a child process, and return whether all passed."""
    started = time.perf_counter()
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        failures = {}
        with tempfile.NamedTemporaryFile() as file:
            for content in contents:
                signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
                if failure := run_case(read, file.name, content):
                    failures.setdefault(failure.partition(", on ")[0], failure)
        for failure in failures.values():
            print(f"{name}: {failure}", flush=True)
        os._exit(bool(failures))
    status = os.waitpid(child, 0)[1]
    if os.WIFSIGNALED(status):
        print(f"{name}: stopped by signal {os.WTERMSIG(status)} at {time.perf_counter() - started:.0f} s", flush=True)
    return not status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", default=list(READERS))
    parser.add_argument("--cases", type=int, default=1000, help="mutated files for each reader")
    parser.add_argument("--seed", type=int, default=0)
    options, results = parser.parse_args(), []
    logging.disable()
    for reader in options.readers:
        (read, samples), rng = READERS[reader], random.Random(options.seed)
        results.append(
            run_with_limits(reader, read, (mutate_sample(rng.choice(samples), rng) for _ in range(options.cases)))
        )
        results += [
            run_with_limits(f"{reader}, {name}", read, [text.encode()]) for name, text in generate_pathological_inputs()
        ]
    print(f"{sum(results)} of {len(results)} groups of cases passed.")
    raise SystemExit(not all(results))
