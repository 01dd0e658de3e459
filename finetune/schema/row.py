"""One record of a data set or one request, after reading and sanitizing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import blake2b

Target = Mapping[str, float]
"""Probabilities by label; a missing label has 0. They sum to 1, except for a `multilabel` question."""


@dataclass(frozen=True, slots=True)
class Row:
    """Validation fills in `targets`, and separates `label` from `reply`."""

    location: str
    """`FILE:LINE`, or a request's number."""
    instruction: str = ""
    input: str = ""
    label: str = ""
    """The most probable label of the first question, which `reply` follows. Empty if the row has none."""
    reply: str = ""
    group: str = ""
    error: str = ""
    """Why the record could not be read, if so."""
    targets: Mapping[str, Target] = field(default_factory=dict, compare=False)
    """By question name. A question that the row leaves out is absent."""
    out_of_scope: bool = False
    """True for an example of input that the model must abstain on. It has no targets."""
    can_certify: bool = True
    """False for a row that is not a random sample of real input: a generated one, or one that a model selected."""
    is_bare_object: bool = False
    """True if `input` is the JSON text of a whole request, which was a mapping with no `input` field."""

    @property
    def digest(self) -> int:
        """A 48-bit hash that is equal for rows with the same prompt, whatever its letter case and spacing."""
        words = " ".join(f"{self.instruction}\0{self.input}".lower().split())
        return int.from_bytes(blake2b(words.encode(), digest_size=6).digest(), "big")
