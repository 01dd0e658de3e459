"""Claude Code's PreToolUse protocol. A process starts for every tool call, so imports are kept minimal."""

import http.client
import json
import mmap
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from finetune.agents.gate import Verdict
from finetune.errors import InputError
from finetune.schema.decision import Decision
from finetune.utils.urls import API_KEY_VARIABLE, parse_server_url

_GENERATED_ENTRY_FLAGS = ("isMeta", "isSidechain", "isCompactSummary")
_GENERATED_TEXT_PREFIXES = ("<task-notification>", "<local-command-std", "<bash-std")


@dataclass(frozen=True)
class StdlibHttpDecider:
    """A decider for a single call: importing `RemoteDecider`'s HTTP library takes longer than all of the hook."""

    url: str
    model: str | None
    timeout: float

    def decide(self, text: Any, *, reply: bool = False) -> Decision:
        url = urlsplit(parse_server_url(self.url))
        api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        connection_class = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = connection_class(url.netloc, timeout=self.timeout)
        body = json.dumps({"model": self.model, "input": text, "reply": reply})
        connection.request("POST", f"{url.path}/v1/decide", body, headers)
        with connection.getresponse() as response:
            if response.status != 200:
                raise ConnectionError(
                    f"{self.url} returned HTTP {response.status}: {response.read(400).decode(errors='replace')}"
                )
            return Decision.from_dict(json.load(response))


def read_latest_request(event: Mapping[str, Any]) -> str:
    """Return the user's last prompt and their queued messages. A whole session exceeds a small model's context.

    An event without `transcript_path` has no conversation, and gives "". Claude Code always sends that key.

    Raises:
        InputError: The transcript cannot be read or holds no prompt.
    """
    if "transcript_path" not in event:
        return ""
    path = str(event["transcript_path"])
    user_texts: list[str] = []
    for line in _read_lines_reversed(path):
        try:
            entry = json.loads(line) if b'"user"' in line or b'"queued_command"' in line else {}
            if text := _extract_user_text(entry):
                user_texts.append(text)
                if entry["type"] == "user":
                    break
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:  # Claude Code's format may change
            continue
    if not user_texts:
        raise InputError(f"the transcript {path} holds no prompt from the user.")
    return "\n".join(reversed(user_texts))


def _read_lines_reversed(path: str) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = len(content)
            while end > 0:
                start = content.rfind(b"\n", 0, end) + 1
                yield content[start:end]
                end = start - 1
    except (OSError, ValueError) as error:  # mmap raises ValueError for an empty file
        raise InputError(f"the transcript {path} cannot be read ({error}).") from None


def _extract_user_text(entry: dict[str, Any]) -> str:
    """Return the text that the user typed. Sub-agent reports, command output and summaries share the user's role."""
    if entry.get("type") == "user":
        source = entry
        content = entry["message"]["content"]
    elif (source := entry.get("attachment", {})).get("commandMode") == "prompt":  # queued while the agent worked
        content = source["prompt"]
    else:
        return ""
    is_generated = any(map((entry | source).get, _GENERATED_ENTRY_FLAGS))
    origin = source.get("origin") or {}
    if is_generated or origin.get("kind", "human") != "human":
        return ""
    parts = [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]
    return "\n".join(part for part in parts if not part.startswith(_GENERATED_TEXT_PREFIXES))


def format_hook_output(verdict: Verdict, skip_permission_prompt: bool) -> str:
    """Return the standard output of the hook. Empty output leaves the permission rules of Claude Code in effect."""
    if verdict.allowed and not skip_permission_prompt:
        return ""
    decision = "deny" if verdict.action == "refuse" else verdict.action
    output = {"hookEventName": "PreToolUse", "permissionDecision": decision, "permissionDecisionReason": verdict.reason}
    return json.dumps({"hookSpecificOutput": output}) + "\n"
