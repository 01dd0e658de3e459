"""Delegation of mechanical edits to a cheaper model that measured runs have approved."""

from finetune.agents.delegation.approval import Manifest
from finetune.agents.delegation.handover import Assignment, Delegator, Handover
from finetune.agents.delegation.policy import Edit, Policy

__all__ = ["Assignment", "Delegator", "Edit", "Handover", "Manifest", "Policy"]
