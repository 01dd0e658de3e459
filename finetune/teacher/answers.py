"""A teacher's targets as decisions, and the abstention that replaces them if the teacher is unavailable."""

from dataclasses import replace

from finetune.schema.decision import Answer, Decision
from finetune.schema.protocol import Protocol, Question
from finetune.schema.row import Target
from finetune.teacher.base import Targets


def build_answer(target: Target, question: Question) -> Answer:
    probabilities = {label: target.get(label, 0.0) for label in question.labels}
    if question.is_multilabel:
        labels = [label for label, probability in probabilities.items() if probability > 0.5]
        confidence = min(max(probability, 1 - probability) for probability in probabilities.values())
        return Answer(None, None, probabilities, confidence, labels=labels)
    label = max(probabilities, key=probabilities.__getitem__)
    expected_level = sum(level * probability for level, probability in enumerate(probabilities.values()))
    score = expected_level if question.type == "score" else None
    return Answer(label, label, probabilities, probabilities[label], score=score)


def build_teacher_decision(targets: Targets, protocol: Protocol) -> Decision:
    answers = {name: build_answer(targets[name], question) for name, question in protocol.questions.items()}
    return Decision(answers=answers, source="teacher")


def build_uniform_decision(protocol: Protocol) -> Decision:
    """Return an abstention that favours no label, for a cascade with no local model."""
    targets = {
        name: dict.fromkeys(question.labels, 0.5 if question.is_multilabel else 1 / len(question.labels))
        for name, question in protocol.questions.items()
    }
    return convert_to_abstention(build_teacher_decision(targets, protocol), protocol)


def convert_to_abstention(decision: Decision, protocol: Protocol) -> Decision:
    """Abstain on every question. A label with `max_miss_rate` is still returned, as when the model abstains."""
    answers = {}
    for name, answer in decision.answers.items():
        question = protocol.questions[name]
        protected_labels = [label for label, rule in question.decisions.items() if rule.max_miss_rate is not None]
        label = answer.label if answer.label in protected_labels else question.abstention_label
        labels = None
        if answer.labels is not None:
            kept_labels = {question.fallback, *set(answer.labels).intersection(protected_labels)}
            labels = [candidate for candidate in question.labels if candidate in kept_labels]
        answers[name] = replace(answer, label=label, abstained=True, labels=labels)
    return replace(decision, answers=answers, source="local")


def extend_labels(decision: Decision, protocol: Protocol) -> Decision:
    """Give a probability of 0 to each label of `protocol` that the local model was not trained on."""
    answers = {
        name: replace(answer, probabilities=dict.fromkeys(protocol.questions[name].labels, 0.0) | answer.probabilities)
        for name, answer in decision.answers.items()
    }
    return replace(decision, answers=answers)


def answers_agree(local: Answer, teacher: Answer) -> bool:
    if local.labels is not None:
        return set(local.labels) == set(teacher.labels or ())
    return local.predicted == teacher.predicted


def get_reply_label(decision: Decision) -> str:
    """Return the first question's label, which a reply follows. It is empty for a `multilabel` question."""
    return next(iter(decision.answers.values())).label or ""
