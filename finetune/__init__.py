"""Fine-tune a language model to decide before it talks. Names load on first use, so importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune.agents.gate import Gate, Verdict
    from finetune.agents.remote import RemoteDecider, RemoteError
    from finetune.agents.validator import Validator
    from finetune.errors import InputError
    from finetune.estimator.classifier import DecisionClassifier
    from finetune.evaluation.run import evaluate
    from finetune.inference.decider import Decider
    from finetune.retrieval.embedder import Embedder
    from finetune.retrieval.index import Index
    from finetune.schema.decision import Decision
    from finetune.teacher.cascade import Cascade
    from finetune.text.toolcalls import ToolCall
    from finetune.training.config import TrainConfig
    from finetune.training.start import train

__all__ = ["Cascade", "Decider", "Decision", "DecisionClassifier", "Embedder", "Gate", "Index", "InputError",
           "RemoteDecider", "RemoteError", "ToolCall", "TrainConfig", "Validator", "Verdict", "evaluate",
           "train"]  # fmt: skip

_EXPORTS_BY_MODULE = {
    "agents.gate": ("Gate", "Verdict"),
    "agents.remote": ("RemoteDecider", "RemoteError"),
    "agents.validator": ("Validator",),
    "estimator.classifier": ("DecisionClassifier",),
    "evaluation.run": ("evaluate",),
    "inference.decider": ("Decider",),
    "retrieval.embedder": ("Embedder",),
    "retrieval.index": ("Index",),
    "schema.decision": ("Decision",),
    "errors": ("InputError",),
    "teacher.cascade": ("Cascade",),
    "text.toolcalls": ("ToolCall",),
    "training.config": ("TrainConfig",),
    "training.start": ("train",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"finetune.{module}"), name)
    raise AttributeError(f"module 'finetune' has no attribute {name!r}")
