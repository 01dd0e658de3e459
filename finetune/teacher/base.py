"""The interface of a teacher: a remote model that answers every question of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from finetune.agents.api_client import ApiClient
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row, Target

if TYPE_CHECKING:
    from finetune.inference.decider import Decider

Targets = Mapping[str, Target]
"""A target for each question, by name."""


class Teacher(ABC):
    """Thread-safe."""

    def __init__(self, protocol: Protocol, client: ApiClient) -> None:
        self.protocol = protocol
        self.client = client

    @abstractmethod
    def label_row(self, row: Row) -> Targets:
        """Return the teacher's answer to every question.

        Raises:
            InputError: If the teacher rejects the row, refuses, or returns anything but the protocol's labels.
            RemoteError: If the teacher is unavailable.
        """


def apply_trained_instruction(row: Row, decider: Decider | None, protocol: Protocol) -> Row:
    """Give `row` the instruction that `decider` reads for it, in place of an alias or none.

    The teacher then answers the same question, and its rows train together with the checkpoint's earlier data.
    """
    if decider is None:
        return row
    renderer = decider.renderer
    instruction = renderer.policy.resolve_instruction(row.instruction, row.input) or renderer.format.instruction
    return row if instruction == (row.instruction or protocol.instruction) else replace(row, instruction=instruction)


def strip_brackets(label: str) -> str:
    return label[1:-1]
