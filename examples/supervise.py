"""A stuck worker is steered, and the next round loads the skill that its supervisor wrote.

python examples/supervise.py [URL MODEL]     with no URL, the worker is scripted. The supervisor always is.
"""

import sys
import tempfile

from finetune import ToolCall
from finetune.agents.chat import ChatModel
from finetune.agents.supervision import Library, Supervisor

LOOK_UP_TOOL = {
    "name": "look_up_order",
    "description": "Look up an order's status.",
    "parameters": {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]},
}
HINT = 'Order ids start with ORD-. For order 7, call look_up_order with {"id": "ORD-7"}.'


def look_up_order(id):
    return "It has shipped." if id == "ORD-7" else "Error: no such order."


def generate_worker_turn(messages, tools):
    if "shipped" in messages[-1]["content"]:
        return ToolCall("hand_in", {"text": "Order 7 has shipped."})
    return ToolCall("look_up_order", {"id": "ORD-7" if "ORD-" in str(messages) else "7"})


def generate_supervisor_turn(messages, tools):
    return [ToolCall("guide", {"text": HINT}), ToolCall("write_skill", {"name": "order ids", "text": HINT})]


worker = generate_worker_turn
if sys.argv[1:]:
    worker = ChatModel(*sys.argv[1:3], tools_in_prompt=True, temperature=0, max_tokens=80)
supervisor = Supervisor(worker, generate_supervisor_turn, [(LOOK_UP_TOOL, look_up_order)], max_turns=8)
with tempfile.TemporaryDirectory() as directory:
    library = Library(directory)
    for round_number in (1, 2):
        (run,), _ = supervisor.run_round(
            ["What is the status of order 7?"], library, lambda run: "shipped" in run.result
        )
        skills = list(library.read())
        print(f"Round {round_number}: success {run.success}, steered {run.consultations}, library {skills}")
        print(f"  {run.status}: {run.result}")
