"""Renders a proposed tool call as a prompt. Training and the gate share this code, so their inputs match."""

import json
from collections.abc import Mapping
from typing import Any

from finetune.errors import InputError
from finetune.text.conversation import Turn, build_call_turn, format_transcript, read_turns
from finetune.text.toolcalls import Tool, ToolCall, read_calls, read_tools

CALL_KEYS = ("call", "calls", "tool_call", "proposed_call")
HISTORY_KEYS = ("messages", "conversation", "conversations", "request", "input", "prompt")
VERDICT_LABELS = {"allow": "CONFIRM", "ask": "QUERY_MORE", "refuse": "REJECT", "deny": "REJECT"}


def is_trace(fields: Mapping[str, Any]) -> bool:
    """Return whether a data row describes a proposed tool call."""
    if any(isinstance(fields.get(key), dict | list) for key in CALL_KEYS) and not fields.keys().isdisjoint(
        HISTORY_KEYS
    ):
        return True
    return isinstance(fields.get("tools"), list) and not fields.keys().isdisjoint((*CALL_KEYS, "verdict"))


def read_trace(fields: Mapping[str, Any]) -> dict[str, str]:
    """Render a row with `tools`, `messages` and `call`. Without `call`, the last message's calls are used."""
    history: Any = next((fields[key] for key in HISTORY_KEYS if fields.get(key)), [])
    raw_calls = next((fields[key] for key in CALL_KEYS if fields.get(key)), None)
    calls = read_calls(raw_calls or [])
    if raw_calls and not calls:
        raise InputError('the proposed call is unreadable. Write {"name": "...", "arguments": {...}}.')
    turns = read_turns(history)
    if not calls and turns and turns[-1].role == "call":
        calls = read_calls(history[-1])
    return render_trace(read_tools(fields.get("tools") or []), turns, calls)


def render_trace(tools: Mapping[str, Tool], turns: list[Turn], calls: list[ToolCall]) -> dict[str, str]:
    """Return `instruction` and `input`. Only the called tools are listed, since some frameworks expose no others."""
    names = sorted(tools.keys() & {call.name for call in calls} if calls else tools)
    definitions = (json.dumps(tools[name].to_dict(), ensure_ascii=False, sort_keys=True) for name in names)
    end = len(turns)
    while calls and end and turns[end - 1].role == "call":  # some frameworks' histories hold the proposal already
        end -= 1
    proposed = [Turn("proposed call", build_call_turn(call).text) for call in calls]
    return {"instruction": "\n".join(["Tools:", *definitions]), "input": format_transcript(turns[:end] + proposed)}


def is_call_prompt(instruction: str, text: str) -> bool:
    """Return whether `render_trace` wrote this prompt for a proposed call."""
    return instruction.startswith("Tools:") and text.rpartition("\n")[2].startswith("Proposed call: ")
