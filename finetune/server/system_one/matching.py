"""Matching a request's questions to trained ones by wording and options, never by position or name.

A model answers what it was trained on whatever is asked, so a question without exactly one match is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from finetune.checkpoint.format import Checkpoint
from finetune.errors import format_excerpt, format_list
from finetune.schema.protocol import DEFAULT_QUESTION, Question
from finetune.server.errors import ApiError
from finetune.server.system_one.options import YES_NO_PAIRS, OptionMapper, OptionMapping
from finetune.server.system_one.request import Noul, RequestQuestion, Wording, parse_wording
from finetune.text.instructions import InstructionPolicy, normalize_instruction

_MAX_LISTED_ITEMS = 255


@dataclass(frozen=True)
class QuestionMatch:
    requested: RequestQuestion
    trained_name: str
    trained: Question
    labels: dict[str, str]
    """By option key. For one label of a `multilabel` question, the only key is `true`."""
    instruction: str | None = None
    """The instruction to render, or None for the checkpoint's default."""


class _NoMatchError(Exception):
    pass


class QuestionMatcher:
    """Matches questions for one checkpoint."""

    def __init__(self, checkpoint: Checkpoint, policy: InstructionPolicy) -> None:
        self._protocol = checkpoint.protocol
        self._labels_by_instruction = checkpoint.inputs.labels_by_instruction
        self._policy = policy
        self._mappers = {name: OptionMapper(question) for name, question in self._protocol.questions.items()}
        first = self._protocol.first_question
        # Formats 1 to 3 give their question the protocol's default instruction, which is not a wording of its own.
        self._has_own_wording = first.instruction not in ("", self._protocol.instruction)
        # With one plain question, a request's wording is compared with the instructions that the model reads.
        self._matches_instructions = len(self._mappers) == 1 and not first.is_multilabel

    def match_questions(self, questions: Mapping[str, RequestQuestion]) -> dict[str, QuestionMatch]:
        """Find the trained question that answers each of a request's questions.

        Args:
            questions: By the request's own names, which are not used for matching.

        Returns:
            The matches, under the same names.

        Raises:
            ApiError: 422, if a question matches no trained question or several.
        """
        matches = {}
        untrained_wordings: dict[tuple[str, str | None], str] = {}
        for name, requested in questions.items():
            wording = self._read_wording(requested)
            try:
                if self._matches_instructions:
                    match = self._match_instruction(requested, wording)
                else:
                    match = self._match_protocol_question(requested, wording)
                if wording.text and not self._is_trained_wording(wording.text):
                    target = match.trained_name, match.instruction
                    if untrained_wordings.setdefault(target, wording.text) != wording.text:
                        raise _NoMatchError("it was trained on one question with these labels, and is being asked two")
            except _NoMatchError as error:
                reason = str(error).rstrip(".")
                message = f"Cannot answer {format_excerpt(name)}: {reason}. {self._describe_trained_questions()}"
                raise ApiError(422, message, "questions", name) from None
            matches[name] = match
        return matches

    def _read_wording(self, requested: RequestQuestion) -> Wording:
        wording = parse_wording(requested)
        if not wording.text and wording.field_name and self._is_trained_wording(wording.field_name):
            return wording._replace(text=wording.field_name)
        return wording

    def _is_trained_wording(self, text: str) -> bool:
        return self._policy.find_trained(text) is not None or self._policy.find_question_wording(text) is not None

    def _match_protocol_question(self, requested: RequestQuestion, wording: Wording) -> QuestionMatch:
        mappings = {name: _map_all_labels(mapper, requested, wording) for name, mapper in self._mappers.items()}
        compatible = {name: mapping for name, mapping in mappings.items() if mapping}
        named_questions = self._find_by_wording(wording)
        if named_questions:
            candidates = [name for name in named_questions if name in compatible]
        else:
            candidates = self._find_by_options(requested, wording, compatible)
        if len(candidates) == 1:
            (name,) = candidates
            instruction = self._policy.find_trained(wording.text) if wording.text else None
            return QuestionMatch(requested, name, self._protocol.questions[name], compatible[name].labels, instruction)
        if candidates:
            raise _NoMatchError(f"it matches {format_list(candidates)}. Set `instructions` to the wording of one")
        if named_questions:
            raise _NoMatchError(f"its options must name the labels of {format_list(named_questions)}, each once")
        if wording.text:
            raise _NoMatchError(_format_wording_refusal(wording.text))
        raise _NoMatchError("its options identify no trained question. Set `instructions` to the wording of one")

    def _find_by_wording(self, wording: Wording) -> list[str]:
        """A question that the protocol gives no `instruction` has its name as its wording."""
        questions = self._protocol.questions
        trained_wording = self._policy.find_question_wording(wording.text)
        if trained_wording is not None:
            find_wording = self._policy.find_question_wording
            return [name for name, item in questions.items() if find_wording(item.instruction) == trained_wording]
        texts = {normalize_instruction(wording.text), normalize_instruction(wording.field_name)}
        return [name for name, item in questions.items() if not item.instruction and name.casefold() in texts]

    def _find_by_options(
        self, requested: RequestQuestion, wording: Wording, compatible: Mapping[str, OptionMapping]
    ) -> list[str]:
        explicit = [name for name, mapping in compatible.items() if mapping.is_explicit]
        if wording.text and self._policy.find_trained(wording.text) is None:
            # Named options identify a question that has no wording to contradict them. Yes and no do not.
            questions = self._protocol.questions
            return [name for name in explicit if not questions[name].instruction and not _is_yes_no(questions[name])]
        is_bare_noul = isinstance(requested, Noul) and not wording.field_name and not requested.criteria
        return list(compatible) if is_bare_noul else explicit

    def _match_instruction(self, requested: RequestQuestion, wording: Wording) -> QuestionMatch:
        if wording.option:
            raise _NoMatchError("it asks about one option of a list, which needs a `multilabel` question")
        ((name, mapper),) = self._mappers.items()
        labels = mapper.map_options(requested).labels
        text = wording.text
        if text and self._policy.find_trained(text) is None:
            if (self._has_own_wording or name != DEFAULT_QUESTION) and self._find_by_wording(Wording(text)):
                text = ""
            elif self._has_own_wording and not self._policy.accepts_any:
                raise _NoMatchError(_format_wording_refusal(text))
        instruction = self._select_instruction(sorted(labels.values()), text)
        return QuestionMatch(requested, name, mapper.question, labels, instruction)

    def _select_instruction(self, offered_labels: list[str], text: str) -> str | None:
        """Return the instruction to render for the wording `text`, or None for the checkpoint's default."""
        policy = self._policy
        trained_instruction = policy.find_trained(text) if text else None
        is_untrained = bool(text) and trained_instruction is None
        if offered_labels == self._protocol.labels:
            if policy.accepts_any:
                return trained_instruction or text or None
            options_suffice = not policy.trained[0] and not _is_yes_no(self._protocol.first_question)
            if is_untrained and not options_suffice:
                raise _NoMatchError(policy.format_refusal(text))
            return None
        tasks = self._labels_by_instruction
        if trained_instruction is not None and trained_instruction in tasks:
            candidates = [trained_instruction]
        else:
            candidates = [instruction for instruction, labels in tasks.items() if set(labels) & set(offered_labels)]
        if len(candidates) == 1 and tasks[candidates[0]] == offered_labels:
            if is_untrained:
                raise _NoMatchError(policy.format_refusal(text))
            return candidates[0]
        task_list = "; ".join(f"{instruction!r} with {format_list(labels)}" for instruction, labels in tasks.items())
        raise _NoMatchError(
            "the options must name its labels, each once (for a noul: YES and NO, or criteria that name two labels)"
            + (f", or those of a question that it was trained on: {task_list}" if tasks else "")
        )

    def _describe_trained_questions(self) -> str:
        if self._matches_instructions and not self._has_own_wording:
            return f"Its labels are {format_list(self._protocol.labels, _MAX_LISTED_ITEMS)}."
        descriptions = [
            f"{format_excerpt(question.instruction or name, 300)} ({question.type}: {format_list(question.labels)})"
            for name, question in self._protocol.questions.items()
        ]
        return f"The trained questions are {format_list(descriptions, _MAX_LISTED_ITEMS)}."


def _map_all_labels(mapper: OptionMapper, requested: RequestQuestion, wording: Wording) -> OptionMapping | None:
    """Return None unless the options are exactly the question's labels, or one label of a `multilabel` question."""
    question = mapper.question
    is_list_option = isinstance(requested, Noul) and bool(wording.option)
    if question.is_multilabel != is_list_option:
        return None
    if is_list_option:
        label = mapper.find_list_option(wording.option)
        return OptionMapping({"true": label}, is_explicit=True) if label else None
    option_count = 2 if isinstance(requested, Noul) else len(requested.criteria)
    if option_count != len(question.decisions):
        return None
    mapping = mapper.map_options(requested)
    return mapping if set(mapping.labels.values()) == question.decisions.keys() else None


def _format_wording_refusal(text: str) -> str:
    return (
        f"no trained question has the wording {format_excerpt(text, 300)}. If it is another wording of one, declare "
        "it with --instruction_aliases TRAINED=WORDING"
    )


def _is_yes_no(question: Question) -> bool:
    return any(question.decisions.keys() == set(pair) for pair in YES_NO_PAIRS)
