"""A distribution over labels, from the token log probabilities of a JSON response."""

import json
import math
import re
from collections import defaultdict
from typing import Any

from finetune.schema.protocol import Question
from finetune.schema.row import Target
from finetune.teacher.base import strip_brackets


def compute_label_distribution(logprobs: Any, name: str, question: Question, label: str) -> Target:
    """Return the teacher's probabilities for the question `name`, to which it answered `label`.

    The result is one-hot if `logprobs` is absent or malformed, or ranks another label first.
    """
    try:
        distribution = _trace_alternatives(logprobs["content"], name, question, label)
    except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
        return {label: 1.0}
    is_valid = all(math.isfinite(probability) for probability in distribution.values())
    return distribution if is_valid and distribution[label] >= max(distribution.values()) else {label: 1.0}


def _trace_alternatives(tokens: list[dict[str, Any]], name: str, question: Question, label: str) -> Target:
    """Follow the tokens of `label`, and assign each alternative token's probability to the labels that it begins."""
    text = "".join(token["token"] for token in tokens)
    *_, key_match = re.finditer(rf"{re.escape(json.dumps(name, ensure_ascii=False))}\s*:\s*", text)
    value_start = key_match.end()
    candidates = {_serialize_label(candidate, question): candidate for candidate in question.labels}
    selected_literal = _serialize_label(label, question)
    if not text.startswith(selected_literal, value_start):
        raise ValueError("the tokens do not spell the label")
    distribution: defaultdict[str, float] = defaultdict(float)
    path_probability = 1.0
    token_end = 0
    for token in tokens:
        token_start, token_end = token_end, token_end + len(token["token"])
        if token_end <= value_start:
            continue
        if len(candidates) == 1:
            break
        leading_text = text[token_start:value_start]  # the first token may include the colon or a space
        value_prefix = text[value_start:token_start]
        selected_weight = math.exp(token["logprob"])
        weights: defaultdict[str, float] = defaultdict(float)
        for alternative in token["top_logprobs"]:
            if alternative["token"] == token["token"] or not alternative["token"].startswith(leading_text):
                continue
            literals = _filter_literals(candidates, value_prefix + alternative["token"][len(leading_text) :])
            if selected_literal in literals:  # another tokenization of the same text
                selected_weight += math.exp(alternative["logprob"])
                continue
            for literal in literals:
                weights[candidates[literal]] += math.exp(alternative["logprob"]) / len(literals)
        # Some servers report probabilities from before the schema's constraint, so normalize over valid tokens.
        total_weight = selected_weight + sum(weights.values())
        for candidate, weight in weights.items():
            distribution[candidate] += path_probability * weight / total_weight
        path_probability *= selected_weight / total_weight
        candidates = _filter_literals(candidates, text[value_start:token_end])
    return dict(distribution) | {label: path_probability}


def _serialize_label(label: str, question: Question) -> str:
    name = strip_brackets(label)
    return name.lower() if question.type == "boolean" else json.dumps(name, ensure_ascii=False)


def _filter_literals(candidates: dict[str, str], text: str) -> dict[str, str]:
    """Keep the JSON literals that `text` is a prefix of, or that it completes."""
    return {
        literal: label for literal, label in candidates.items() if literal.startswith(text) or text.startswith(literal)
    }
