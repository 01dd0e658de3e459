"""Converting the manifests of earlier formats to the current one."""

from typing import Any

from finetune.schema.protocol import DEFAULT_QUESTION


def migrate_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 to 3 have one `choice` question on a decoder, and differ only in their TF-IDF tensors."""
    if stored["format_version"] >= 4:
        return stored
    protocol = stored["protocol"]
    calibration = stored["calibration"]
    training = {"labels_by_instruction": {}} | stored["training"]
    instructions = list(training["labels_by_instruction"])
    if training["instructions"] == 1:
        instructions = [stored["prompt_format"]["instruction"]]
    # These formats do not record whether the rows were tool calls. Only stored instructions can rule that out.
    training["trained_on_calls"] = not instructions or any(text.startswith("Tools:") for text in instructions)
    return stored | {
        "protocol": protocol | {"questions": {DEFAULT_QUESTION: protocol | {"type": "choice"}}},
        "prompt_format": stored["prompt_format"] | {"encoder": False, "omit_instruction": False, "sort_keys": False},
        "calibration": {
            "temperatures": {DEFAULT_QUESTION: [calibration["temperature"]]},
            "rows": calibration["rows"],
            "promises": [promise | {"question": DEFAULT_QUESTION} for promise in calibration["promises"]],
        },
        "training": training,
    }
