"""The field names that have a documented meaning."""

import re
from functools import lru_cache

CONVERSATION = ("messages", "conversations", "conversation")
INSTRUCTION = ("instruction", "system", "system_prompt")
TEXT = ("input", "text", "prompt", "sentence", "utterance", "query", "question", "message", "content", "body",
        "review", "comment", "tweet", "description", "premise", "hypothesis", "sentence1", "sentence2",
        "text_pair", "text_a", "text_b", "text1", "text2", "question1", "question2", "request")  # fmt: skip
CONTEXT = ("title", "subject", "context")
LABEL = ("decision_token", "label", "labels", "decision")
SECONDARY_LABEL = ("class", "category", "intent", "target", "sentiment", "label_text", "label_name")
ANSWER = ("output", "completion", "response", "reply", "answer")
HEADER_NAMES = INSTRUCTION + TEXT + CONTEXT + LABEL + ANSWER + SECONDARY_LABEL

ROW_FLAGS = ("out_of_scope", "label_source", "random_sample")
"""Fields that set `Row.out_of_scope` and `Row.can_certify`."""

_METADATA = re.compile(
    r"_.*|unnamed.*|label_.*|.*_(at|by)|(.*_)?(ids?|idx|index|uuid|guid|hash|url|time|timestamp|date|model|source)"
    r"|meta|metadata|split|dataset|group|version|license|lang|language|author|annotator|user|username"
    r"|reason|reasoning|rationale|explanation|confidence|probabilities|tokens|spans|entities"
)


@lru_cache(maxsize=4096)
def normalize_field_name(name: str) -> str:
    """Return `name` in lower case, with an underscore for each run of spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_metadata_name(name: str) -> bool:
    """Return whether the normalized `name` denotes an identifier, a timestamp, provenance or a labeller's notes."""
    return _METADATA.fullmatch(name) is not None
