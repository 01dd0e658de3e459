"""`Decider`: a loaded checkpoint that classifies requests and generates replies."""

import logging
import os
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, compress
from typing import Any

import numpy as np

from finetune.checkpoint.format import Checkpoint
from finetune.data.rows import Request, parse_requests
from finetune.errors import InputError
from finetune.inference.engines.base import FULL_PRECISION, Engine, PrecisionConfig, PrefillState
from finetune.inference.generation import GreedyGenerator
from finetune.inference.loading import DEFAULT_CACHE_MB, load_engine, select_precision
from finetune.inference.pickling import record_load_options, reduce_decider
from finetune.inference.scorer import Scorer
from finetune.schema.decision import MAX_NEW_TOKENS, Answer, Decision
from finetune.schema.labels import ABSTAIN, find_label
from finetune.schema.protocol import Question
from finetune.schema.row import Row
from finetune.stats.quantization_margin import find_low_margin_examples
from finetune.stats.thresholds import DecisionPolicy, ModelScores, Predictions
from finetune.text.tokenization import Prompt, Renderer

logger = logging.getLogger(__name__)

# Limits on concurrent replies, each of which holds its prompt's keys and values for every layer.
_MAX_REPLY_ROWS = 32
_MAX_REPLY_TOKENS = 16_384

Event = tuple[int, Decision | str]
"""A prompt's index, and its decision or a text delta of its reply."""


class Decider:
    """A loaded checkpoint. It is thread-safe.

    A request is a text, a dict with `instruction` and `input`, or a list of chat messages.
    """

    load_options: dict[str, Any] | None = None
    __reduce__ = reduce_decider

    def __init__(
        self,
        checkpoint: Checkpoint,
        renderer: Renderer,
        engine: Engine,
        precision: PrecisionConfig,
        margin: float,
        min_confidence: float = 0.0,
    ) -> None:
        self.checkpoint = checkpoint
        self.protocol = checkpoint.protocol
        self.labels = checkpoint.protocol.labels
        self.renderer = renderer
        self.engine = engine
        self.path = precision
        self.margin = margin
        self.scorer = Scorer.from_checkpoint(checkpoint, engine)
        self.policy = DecisionPolicy(checkpoint.protocol, checkpoint.calibration, min_confidence)
        self.generator = GreedyGenerator(engine, precision, renderer)
        rules = self.protocol.first_question.decisions
        self._fixed_replies = {label: rule.reply for label, rule in rules.items() if rule.reply is not None}
        self.has_replies = bool(self._fixed_replies or checkpoint.architecture.reply_labels)
        self._has_warned = False
        engine.prepare_weights(precision)

    @classmethod
    @record_load_options
    def from_pretrained(
        cls,
        model_path: str | os.PathLike[str] | Checkpoint,
        *,
        quantize_bits: str | int | None = "auto",
        quantize_prefill_only: bool | None = None,
        device: str = "auto",
        cache_mb: float = DEFAULT_CACHE_MB,
        compile: bool | None = None,
        truncate: bool | None = None,
        base_model: str | None = None,
        instruction_aliases: Iterable[str] | None = None,
        min_confidence: float | None = None,
    ) -> Decider:
        """Load a checkpoint or an ONNX export.

        Args:
            model_path: A directory or a Hub id.
            quantize_bits: `auto`, `none`, 8 or 4.
            quantize_prefill_only: True keeps the decision token unquantized; False quantizes all but the head.
            device: `auto`, `cpu` or a GPU such as `cuda:0`.
            cache_mb: The size of the prefix cache. 0 disables it.
            compile: True compiles the layers now, and False never. By default they compile in the background.
            truncate: Whether to cut the middle out of a prompt that is too long. By default as in training.
            base_model: The base model's directory, if it has moved.
            instruction_aliases: Other wordings of the trained instruction, each `WORDING` or `TRAINED=WORDING`.
            min_confidence: Abstain if the probability of the predicted label is below this.

        Raises:
            InputError: If an option is invalid, or the checkpoint or its base model is missing or damaged.
        """
        if not 0 <= (min_confidence or 0) <= 1:
            raise InputError(f"min_confidence must be a fraction from 0 to 1, got {min_confidence}.")
        checkpoint = model_path if isinstance(model_path, Checkpoint) else Checkpoint.load(model_path)
        renderer = checkpoint.create_renderer(truncate, instruction_aliases or ())
        engine = load_engine(checkpoint, device, cache_mb, compile, base_model)
        on_device = replace(checkpoint, margins=checkpoint.get_margins(engine.device_type))
        precision, margin = select_precision(on_device, engine, quantize_bits, quantize_prefill_only)
        return cls(checkpoint, renderer, engine, precision, margin, min_confidence or 0.0)

    def decide(
        self,
        text: Request,
        instruction: str | None = None,
        *,
        reply: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> Decision:
        """Classify one request.

        Args:
            text: The request.
            instruction: Used if the request has none.
            reply: Whether to fill in `Decision.reply`.
            max_new_tokens: The maximum reply length in tokens.

        Raises:
            InputError: If the request is empty or too long, or has an instruction that the model was not trained for.
        """
        return self.decide_batch([text], instruction, reply=reply, max_new_tokens=max_new_tokens)[0]

    def decide_batch(
        self,
        requests: Iterable[Request | Row],
        instruction: str | None = None,
        *,
        reply: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> list[Decision]:
        """Return a decision for each request of a list, DataFrame or Dataset, in order. See `decide`."""
        return self.decide_rendered(self.render_requests(requests, instruction), reply, max_new_tokens)

    def render_requests(self, requests: Iterable[Request | Row], instruction: str | None = None) -> list[Prompt]:
        return self.renderer.render(parse_requests(requests, instruction, self.checkpoint.inputs.trained_on_objects))

    def decide_rendered(self, prompts: Sequence[Prompt], reply: bool, max_new_tokens: int) -> list[Decision]:
        if reply:
            return collect_replies(self.stream_prompts(prompts, max_new_tokens))
        return self.decide_prompts(prompts)

    def decide_stream(
        self, text: Request, instruction: str | None = None, *, max_new_tokens: int = MAX_NEW_TOKENS
    ) -> tuple[Decision, Iterator[str]]:
        """Return the decision and an iterator of its reply's text deltas. Decoding starts at the first `next()`."""
        prompts = self.render_requests([text], instruction)
        state = PrefillState()
        (decision,) = self.decide_prompts(prompts, [state])
        return decision, self._generate_reply(prompts[0], _get_reply_label(decision), state, max_new_tokens)

    def reply(
        self, text: Request, label: str, instruction: str | None = None, *, max_new_tokens: int = MAX_NEW_TOKENS
    ) -> str:
        """Return the reply for a `label` of the caller's choice, such as one that overrules the model.

        Raises:
            InputError: As `decide` does, or if `label` is not in the protocol.
        """
        label = find_label(label, self.protocol.first_question.labels)
        (prompt,) = self.render_requests([text], instruction)
        return "".join(self.reply_to_prompt(prompt, label, max_new_tokens)).strip()

    def clear_cache(self) -> None:
        """Empty the prefix cache."""
        self.engine.clear_cache()

    def warm_up(self) -> None:
        """Load the weights that the first decision and the first recomputation would wait for."""
        prompts = self.render_requests(["."])
        for precision in (self.path,) if self.path.saves_memory else (self.path, FULL_PRECISION):
            self.scorer.compute_scores(prompts, precision)

    def count_uncached_tokens(self, prompts: Sequence[Prompt]) -> list[int]:
        """Estimate the tokens that each prompt adds, given the cache and the prompts before it."""
        token_counts = []
        seen_instructions = set()
        for prompt in prompts:
            is_cached = prompt.instruction in seen_instructions or self.engine.has_cached(prompt.instruction, self.path)
            token_counts.append(len(prompt.input_ids) + 1 + (0 if is_cached else len(prompt.instruction)))
            seen_instructions.add(prompt.instruction)
        return token_counts

    def compute_scores(
        self, prompts: Sequence[Prompt], states: Sequence[PrefillState] = ()
    ) -> tuple[ModelScores, np.ndarray]:
        """Return the scores, and True for each prompt that the margin check recomputed at full precision."""
        scores = self.scorer.compute_scores(prompts, self.path, states)
        is_rerun = np.zeros(len(prompts), dtype=bool)
        if self.path != FULL_PRECISION:
            is_rerun = find_low_margin_examples(scores, self.margin, self.policy)
        if is_rerun.any():
            exact = self.scorer.compute_scores(list(compress(prompts, is_rerun)), FULL_PRECISION)
            scores.logits[is_rerun] = exact.logits
            scores.out_of_scope_scores[is_rerun] = exact.out_of_scope_scores
        if not np.isfinite(scores.logits).all():
            raise FloatingPointError("the model's logits are NaN or infinite, so no decision was made.")
        return scores, is_rerun

    def decide_prompts(self, prompts: Sequence[Prompt], states: Sequence[PrefillState] = ()) -> list[Decision]:
        scores, is_rerun = self.compute_scores(prompts, states)
        questions = self.protocol.questions
        answers_by_question = [
            _build_answers(questions[name], predictions)
            for name, predictions in self.policy.predict_labels(scores).items()
        ]
        columns = prompts, is_rerun.tolist(), (scores.out_of_scope_scores > 0).tolist(), *answers_by_question
        return [
            Decision(
                answers=dict(zip(questions, answers, strict=True)),
                rerun=rerun,
                truncated=prompt.truncated,
                out_of_scope=out_of_scope,
            )
            for prompt, rerun, out_of_scope, *answers in zip(*columns, strict=True)
        ]

    def stream_prompts(self, prompts: Sequence[Prompt], max_new_tokens: int) -> Iterator[Event]:
        """Yield the decisions in order, each before the text deltas of its reply. Replies decode as a batch."""
        running: dict[int, Iterator[str]] = {}
        end = 0
        while running or end < len(prompts):
            start = end
            end += _count_admitted(prompts[start : start + _MAX_REPLY_ROWS], [prompts[index] for index in running])
            if indices := range(start, end):
                states = [PrefillState() for _ in indices]
                decisions = self.decide_prompts(prompts[start:end], states)
                yield from zip(indices, decisions, strict=True)
                for index, decision, state in zip(indices, decisions, states, strict=True):
                    label = _get_reply_label(decision)
                    running[index] = self._generate_reply(prompts[index], label, state, max_new_tokens, eager=True)
            for index in list(running):
                if (delta := next(running[index], None)) is None:
                    del running[index]
                else:
                    yield index, delta

    def reply_to_prompt(self, prompt: Prompt, label: str, max_new_tokens: int) -> Iterator[str]:
        state = PrefillState()
        self.engine.compute_head_logits([prompt], self.path, [state])
        yield from self._generate_reply(prompt, label, state, max_new_tokens)

    def _generate_reply(
        self, prompt: Prompt, label: str | None, state: PrefillState, max_new_tokens: int, eager: bool = False
    ) -> Iterator[str]:
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, got {max_new_tokens}.")
        if not self.has_replies and not self._has_warned:
            self._has_warned = True
            logger.warning("This checkpoint has neither trained nor fixed replies, so its replies are empty.")
        if label in self._fixed_replies:
            return iter([self._fixed_replies[label]])
        if label is None or label not in self.checkpoint.architecture.reply_labels:
            return iter(())  # the model's output after this label is untrained
        return self.generator.generate_reply(prompt, label, state, max_new_tokens, eager)


def _get_reply_label(decision: Decision) -> str | None:
    return next(iter(decision.answers.values())).label


def _build_answers(question: Question, predictions: Predictions) -> Iterator[Answer]:
    labels = question.labels
    selectable = [*labels, ABSTAIN]  # `ABSTAIN_INDEX` is -1
    for values, predicted, selected, confidence, abstained in zip(*(x.tolist() for x in predictions), strict=True):
        probabilities = dict(zip(labels, values, strict=True))
        if question.is_multilabel:
            label = question.abstention_label if abstained else None
            yield Answer(label, None, probabilities, confidence, abstained, labels=list(compress(labels, selected)))
        else:
            score = sum(level * value for level, value in enumerate(values)) if question.type == "score" else None
            yield Answer(selectable[selected], labels[predicted], probabilities, confidence, abstained, score)


def _count_admitted(waiting: Sequence[Prompt], running: Sequence[Prompt]) -> int:
    """Count the waiting prompts that start now. They wait until half the slots are free, to prefill as a batch."""
    if len(running) > _MAX_REPLY_ROWS // 2:
        return 0
    token_totals = list(accumulate(map(len, waiting[: _MAX_REPLY_ROWS - len(running)])))
    admitted_count = bisect(token_totals, _MAX_REPLY_TOKENS - sum(map(len, running)))
    return admitted_count if running else max(admitted_count, 1)


def collect_replies(events: Iterable[Event]) -> list[Decision]:
    items_by_index: dict[int, list[Any]] = {}
    for index, item in events:
        items_by_index.setdefault(index, []).append(item)
    return [replace(decision, reply="".join(deltas).strip()) for decision, *deltas in items_by_index.values()]
