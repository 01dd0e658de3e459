"""The body of `/v1/models`."""

import time
from datetime import date
from typing import Any

from finetune.checkpoint.format import MANIFEST, Checkpoint
from finetune.server.service import Service
from finetune.utils.atomic_io import resolve_file


def build_model_list(service: Service) -> dict[str, Any]:
    """Return the served models, for System One clients under `models` and for OpenAI clients under `data`."""
    models = []
    openai_models = []

    def add_model(name: str, timestamp: float, fields: dict[str, Any]) -> None:
        models.append({"name": name, "release_date": date.fromtimestamp(timestamp).isoformat()} | fields)
        openai_models.append({"id": name, "object": "model", "created": int(timestamp), "owned_by": "decision-tokens"})

    for name, decider in service.deciders.items():
        manifest_path = resolve_file(decider.checkpoint.folder, MANIFEST)
        add_model(name, manifest_path.stat().st_mtime, _describe_checkpoint(decider.checkpoint))
    for name in service.embedders:
        add_model(name, time.time(), {"description": "Embeds text."})
    return {"models": models, "object": "list", "data": openai_models}


def _describe_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    protocol = checkpoint.protocol
    questions = {
        name: {
            "type": question.type,
            "instruction": question.instruction,
            "labels": question.labels,
            "fallback": question.fallback,
        }
        for name, question in protocol.questions.items()
    }
    return {
        "description": f"Decides by the protocol {protocol.name}.",
        "x_labels": protocol.labels,
        "x_instruction": checkpoint.prompt_format.instruction,
        "x_questions": questions,
    }
