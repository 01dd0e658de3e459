"""Install the delegation plugin in the current opencode project. With no flag, handle one of its events."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune.cli.options import DeciderOptions, Parser
from finetune.errors import InputError
from finetune.utils.options import declare_option

_INSTALL_PATH = Path(".opencode/plugins/delegation.js")


@dataclass
class Options:
    install: bool = declare_option(False, f"validate .opencode/delegation.yaml and write {_INSTALL_PATH}")


def run_command(argv: Sequence[str]) -> int:
    options = Parser("opencode", __doc__, Options).parse_options(argv, Options)
    from finetune.agents.delegation import Manifest, Policy
    from finetune.agents.delegation.opencode import PLUGIN_PATH, handle_event, read_settings
    from finetune.agents.versions import keep_previous_version
    from finetune.utils.atomic_io import write_file_atomically
    from finetune.utils.json_parsing import parse_json

    settings = read_settings()
    if options.install:
        Policy(Manifest.load(settings["manifest"]), settings["model"], level=settings["level"])
        source = PLUGIN_PATH.read_text(encoding="utf-8")
        if _INSTALL_PATH.exists() and not _INSTALL_PATH.read_bytes().startswith(source[:60].encode()):
            raise InputError(f"{_INSTALL_PATH} was not written by this command. Rename it.")
        content = source.replace('"python3"', json.dumps(sys.executable)).encode()
        if _INSTALL_PATH.exists() and _INSTALL_PATH.read_bytes() != content:
            print(f"Kept the previous plugin as {keep_previous_version(_INSTALL_PATH)}.")
        write_file_atomically(_INSTALL_PATH, content)
        print(f"Wrote {_INSTALL_PATH}.")
        return 0
    event = parse_json(sys.stdin.buffer.read())
    needs_decider = settings["decider"] and event["type"] == "turn"
    decider = DeciderOptions(settings["decider"]).load_or_connect() if needs_decider else None
    print(json.dumps(handle_event(event, settings, decider)))
    return 0
