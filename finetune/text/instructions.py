"""Which instructions a checkpoint may be asked. A model answers the question it was trained on, whatever is asked."""

import re
from collections.abc import Iterable, Sequence

from finetune.errors import InputError, format_excerpt
from finetune.text.traces import is_call_prompt
from finetune.utils.sanitize import sanitize_text


def normalize_instruction(text: str) -> str:
    """Return `text` without differences of letter case, spacing and final punctuation."""
    return re.sub(r"[ .?!:。]{1,8}$", "", " ".join(sanitize_text(text).casefold().split()))


class InstructionPolicy:
    """Maps a request's instruction to the one that the model reads, or refuses the request."""

    def __init__(
        self,
        trained: Sequence[str],
        accepts_any: bool,
        accepts_calls: bool,
        aliases: Iterable[str] = (),
        question_wordings: Sequence[str] = (),
    ) -> None:
        """
        Args:
            trained: The instructions that the checkpoint stores.
            accepts_any: True if training showed several instructions, so that the model reads them.
            accepts_calls: True if the model was trained on proposed tool calls.
            aliases: Other wordings, each `TRAINED=WORDING`, or just `WORDING` if `trained` has one entry.
            question_wordings: The `instruction` of each of the protocol's questions, which the model does not read.
        """
        self.trained = list(trained)
        self.accepts_any = accepts_any
        self.accepts_calls = accepts_calls
        self._by_wording = {normalize_instruction(text): text for text in trained}
        self._question_by_wording = {normalize_instruction(text): text for text in question_wordings if text}
        for alias in [aliases] if isinstance(aliases, str) else aliases:
            self._add_alias(alias)

    def _add_alias(self, alias: str) -> None:
        original, separator, wording = alias.partition("=")
        if not separator:
            if len(self.trained) != 1:
                raise InputError(
                    f"instruction_aliases: write {format_excerpt(alias)} as TRAINED=WORDING for this checkpoint."
                )
            self._by_wording[normalize_instruction(alias)] = self.trained[0]
        elif (trained := self.find_trained(original)) is not None:  # else it is for another served checkpoint
            self._by_wording[normalize_instruction(wording)] = trained
        if separator and (question := self.find_question_wording(original)) is not None:
            self._question_by_wording[normalize_instruction(wording)] = question

    def find_question_wording(self, wording: str) -> str | None:
        """Return the `instruction` of the protocol's question that `wording` stands for, if any."""
        return self._question_by_wording.get(normalize_instruction(wording))

    def find_trained(self, wording: str) -> str | None:
        """Return the trained instruction that `wording` stands for, if any."""
        return self._by_wording.get(normalize_instruction(wording))

    def resolve_instruction(self, instruction: str, text: str) -> str:
        """Return the instruction to render for a request. An empty one selects the checkpoint's default.

        Raises:
            InputError: If the checkpoint was not trained for this instruction, or for tool calls.
        """
        if is_call_prompt(instruction, text):
            if not self.accepts_calls:
                raise InputError(
                    "this checkpoint was not trained on tool calls, so it cannot judge one. "
                    "Train a gate on rows with `messages`, `call` and `verdict`."
                )
            return instruction
        if self.accepts_any or not instruction or instruction in self.trained:
            return instruction
        if (trained := self.find_trained(instruction)) is None:
            raise InputError(self.format_refusal(instruction))
        return trained

    def format_refusal(self, instruction: str) -> str:
        trained = " and ".join(format_excerpt(text, 300) for text in self.trained if text) or "no instruction"
        return (
            f"this checkpoint was trained with {trained}, and cannot answer {format_excerpt(instruction, 300)}. "
            "Leave the instruction out or, if it is another wording, declare it with --instruction_aliases."
        )
