"""Claude Code's PreToolUse hook: read a tool call from standard input and check it with `finetune serve`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from finetune.cli.options import Parser, RuleOptions
from finetune.errors import InputError
from finetune.utils.options import declare_option
from finetune.utils.urls import DEFAULT_URL


@dataclass
class Options(RuleOptions):
    url: str = declare_option(DEFAULT_URL, "URL of the server")
    model: str | None = declare_option(None, "name of a served checkpoint; by default the first")
    timeout: float = declare_option(10.0, "seconds for the whole check; keep it below Claude Code's own hook timeout")
    on_error: str = declare_option("ask", "action when the model fails or times out", "ask", "refuse")
    min_confidence: float = declare_option(0.0, "ask when the model's confidence is below this probability")
    allow: bool = declare_option(False, "let CONFIRM skip Claude Code's own permission prompt")
    reply: bool = declare_option(False, "use the model's reply as the reason")
    log: str | None = declare_option(None, "append each call and verdict to this JSONL file")


def run_command(argv: Sequence[str]) -> int:
    try:
        sys.stdout.write(_handle_event(Parser("hook", __doc__, Options).parse_options(argv, Options)))
    except (Exception, KeyboardInterrupt) as error:  # Claude Code blocks on status 2, and runs the call on any other
        raise InputError(f"the call is blocked, since the gate could not check it: {error}") from None
    return 0


def _handle_event(options: Options) -> str:
    from finetune.agents.gate import Gate
    from finetune.agents.hook import StdlibHttpDecider, format_hook_output, read_latest_request
    from finetune.utils.json_parsing import parse_json

    event = parse_json(sys.stdin.buffer.read())
    if not isinstance(event, dict) or "tool_name" not in event:
        raise InputError("standard input has no tool_name. Use this command for PreToolUse only.")
    gate = Gate(
        StdlibHttpDecider(options.url, options.model, options.timeout),
        timeout=options.timeout,
        on_error="refuse" if options.on_error == "refuse" else "ask",
        min_confidence=options.min_confidence,
        reply=options.reply,
        log=options.log,
        **options.build_rules(event.get("cwd")),
    )
    if "tool_input" not in event and (keys := [key for key, value in event.items() if isinstance(value, dict)]):
        raise InputError(f"the event has no tool_input, but has {keys[0]!r}. Put the arguments under tool_input.")
    call = {"name": event["tool_name"], "arguments": event.get("tool_input")}
    verdict = gate.check(call, lambda: read_latest_request(event))  # a function, so that the timeout covers the reading
    return format_hook_output(verdict, options.allow)
