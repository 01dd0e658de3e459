"""A delegated edit fails its test, and passes on the retry.

python examples/delegate.py [URL MODEL]     with no URL, the worker is scripted
"""

import sys
import tempfile
from pathlib import Path

from finetune.agents.chat import ChatModel
from finetune.agents.delegation import Delegator
from finetune.agents.delegation.handover import file_editor

SOURCE = "def area(w, h):\n    return w * h\n\n\ndef square(side):\n    return area(side, side)\n"
CHECK_COMMAND = [
    sys.executable,
    "-c",
    "import shapes; assert shapes.rectangle_area(2, 3) == 6; assert shapes.square(2) == 4",
]


def generate_scripted_edit(messages, tools):
    """Rename only the definition, unless the prompt has the resulting error."""
    replacement_count = 2 if "NameError" in messages[0]["content"] else 1
    return f"```python\n{SOURCE.replace('area', 'rectangle_area', replacement_count)}```"


model = ChatModel(*sys.argv[1:3], temperature=0, max_tokens=200) if sys.argv[1:] else generate_scripted_edit
with tempfile.TemporaryDirectory() as directory:
    source = Path(directory, "shapes.py")
    log = Path(directory, "runs.jsonl")
    source.write_text(SOURCE)
    delegator = Delegator(file_editor(model), "worker", CHECK_COMMAND, log=log, folder=directory)
    result = delegator.delegate("Rename the function area to rectangle_area.", [source], "rename")
    print(f"Passed {result.passed} after {result.tries} tries.\n{source.read_text()}\n{log.read_text()}")
