"""Telling a label from free text in an output field or an assistant's turn."""

import re

LEADING_LABEL = re.compile(r"[\[［]([^\[\]［］\n\"{]{1,200})[\]］](?!\()[:：]?")
_SENTENCE_ENDINGS = (".", "!", "?", "。", "！", "？")


def strip_reasoning(answer: str) -> str:
    """Return `answer` without a leading `<think>` block."""
    if answer.startswith("<think>") and "</think>" in answer:
        return answer.partition("</think>")[2].strip()
    return answer


def is_free_text(answer: str) -> bool:
    """Return whether `answer` is too long to be a label without brackets."""
    word_count = len(answer.split())
    return "\n" in answer or len(answer) > 80 or word_count > 8 or (word_count > 3 and answer[-1] in ".!?")


def starts_with_label(answer: str, max_words: int = 5) -> bool:
    """Return whether `answer` starts with a bracketed label, or with a line of at most `max_words` words.

    A line that ends as a sentence does is not a label.
    """
    answer = strip_reasoning(answer)
    first_line = answer.partition("\n")[0]
    is_phrase = len(first_line.split()) <= max_words and not first_line.endswith(_SENTENCE_ENDINGS)
    return is_phrase or LEADING_LABEL.match(answer) is not None
