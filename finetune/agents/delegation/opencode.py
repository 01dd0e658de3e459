"""Handles one event of the opencode plugin. The plugin stores the session's state between events."""

import re
from collections.abc import Mapping
from itertools import batched
from pathlib import Path
from typing import Any

from finetune.agents.chat import ChatModel
from finetune.agents.delegation.approval import Manifest
from finetune.agents.delegation.handover import Delegator
from finetune.agents.delegation.policy import NEW_FILE, DelegationState, Edit, Policy
from finetune.schema.decision import SupportsDecide
from finetune.utils.files import YamlNode

PLUGIN_PATH = Path(__file__).with_name("opencode.js")
SETTINGS_PATH = ".opencode/delegation.yaml"
_REQUIRED_SETTINGS = ("worker", "model", "manifest", "check")
_DEFAULT_SETTINGS = {"level": "aggressive", "task_type": "edit", "decider": "", "log": ".opencode/delegation.jsonl"}
_PATCH_HEADER = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)$", re.MULTILINE)


def read_settings() -> dict[str, str]:
    root = YamlNode.load(SETTINGS_PATH)
    fields = root.read_fields((*_REQUIRED_SETTINGS, *_DEFAULT_SETTINGS))
    return _DEFAULT_SETTINGS | {
        name: root.require_field(fields, name).get_text() for name in (*_REQUIRED_SETTINGS, *fields)
    }


def handle_event(
    event: Mapping[str, Any], settings: Mapping[str, str], decider: SupportsDecide | None
) -> dict[str, Any]:
    """Handle an event in the project directory.

    Returns:
        `tally`, the new state, and `text`: an instruction for a `turn` event, the reason for blocking an `edit`, or
        the result of a `delegate`.
    """
    policy = Policy(
        Manifest.load(settings["manifest"]),
        settings["model"],
        task_type=decider or settings["task_type"],
        level=settings["level"],
        worker_is_up=ChatModel(settings["worker"]).is_up,
    )
    if event.get("tally"):
        policy.state = DelegationState.from_dict(event["tally"])
    if event["type"] == "turn":
        text = policy.start_turn(event["text"])
    elif event["type"] == "edit":
        text = policy.check(parse_edits(event["args"]))
    else:
        text = _delegate_task(policy, settings, event["task"], event["files"])
    return {"text": text, "tally": policy.state.to_dict()}


def parse_edits(arguments: Mapping[str, Any]) -> list[Edit]:
    """Return the edits in the arguments of opencode's `edit`, `write` or `patch` tool."""
    if "patchText" in arguments:
        sections = batched(_PATCH_HEADER.split(arguments["patchText"])[1:], 3, strict=True)
        return [
            Edit(path.strip(), places=max(1, body.count("\n@@")), creates=action == "Add")
            for action, path, body in sections
            if action != "Delete"
        ]
    path = Path(arguments.get("filePath") or arguments["path"])  # opencode 1 and 2, respectively
    replacement_count = 1
    if arguments.get("replaceAll") and arguments.get("oldString") and path.is_file():
        replacement_count = max(1, path.read_text(encoding="utf-8", errors="replace").count(arguments["oldString"]))
    return [Edit(str(path), places=replacement_count, creates=not path.exists())]


def _delegate_task(policy: Policy, settings: Mapping[str, str], task: str, files: list[str]) -> str:
    policy.note_delegated(files)
    task_types = {policy.state.task_type if Path(name).exists() else NEW_FILE for name in files}
    if policy.level == "off" or not all(map(policy.approves, task_types)) or not policy.worker_is_up():
        return "The worker is off, down or not approved for this. Make the change yourself."
    delegator = Delegator(settings["worker"], settings["model"], settings["check"], log=settings["log"])
    result = delegator.delegate(task, files, NEW_FILE if task_types == {NEW_FILE} else policy.state.task_type)
    if result.passed:
        return f"The worker changed {', '.join(files)}, and the check passes."
    message = f"The worker failed, and its edits were rolled back. Make the change yourself.\n{result.error}"
    if result.backup_directory:
        message += f"\nThe original files are in {result.backup_directory}."
    return message
