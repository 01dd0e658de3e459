"""Low-cost monitoring of a long-running agent, with escalation to a large model."""

from finetune.agents.supervision.library import Library, Notes
from finetune.agents.supervision.screen import Screen
from finetune.agents.supervision.supervisor import Run, Supervisor

__all__ = ["Library", "Notes", "Run", "Screen", "Supervisor"]
