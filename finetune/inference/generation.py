"""Greedy decoding with continuous batching: all replies that are being consumed advance in one step."""

import logging
from collections import deque
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np

from finetune.inference.engines.base import Engine, GenerationState, PrecisionConfig, PrefillState
from finetune.text.tokenization import Prompt, Renderer
from finetune.utils.forking import create_fork_safe_lock

logger = logging.getLogger(__name__)


class GreedyGenerator:
    """Thread-safe. Each reply is decoded at most one token ahead of its consumer."""

    def __init__(self, engine: Engine, precision: PrecisionConfig, renderer: Renderer) -> None:
        self._engine = engine
        self._precision = precision
        self._renderer = renderer
        self.allowed_token_mask = np.ones(renderer.vocabulary_size, dtype=bool)
        """True for each token id that a reply may contain."""
        self.allowed_token_mask[list(renderer.control_ids - {renderer.format.eos})] = False
        self._token_queues: WeakKeyDictionary[GenerationState, deque[int]] = WeakKeyDictionary()
        self._lock = create_fork_safe_lock()

    def generate_reply(
        self, prompt: Prompt, label: str, state: PrefillState, max_new_tokens: int, is_eager: bool = False
    ) -> Iterator[str]:
        """Return a lazy iterator over the text deltas of the reply.

        Args:
            prompt: The prompt that was decided.
            label: The label that starts the reply.
            state: What the engine retained from the decision.
            max_new_tokens: Maximum reply length in tokens. The context length also limits it.
            is_eager: If True, the reply joins the decoding batch now, and otherwise at the first `next()`.
        """
        prefix_ids = self._renderer.get_reply_prefix_ids(label)
        free_context = self._renderer.format.context_length - len(prompt) - len(prefix_ids)
        token_limit = max(min(max_new_tokens, free_context), 0)
        generation = GenerationState(prompt, list(prefix_ids), token_limit, state)
        if is_eager:
            self._register_generation(generation)
        return self._renderer.decode(self._generate_tokens(generation, token_limit))

    def _register_generation(self, generation: GenerationState) -> deque[int]:
        with self._lock:
            return self._token_queues.setdefault(generation, deque())

    def _generate_tokens(self, generation: GenerationState, token_limit: int) -> Iterator[int]:
        """`token_limit` is an argument because other replies' steps may lower `remaining_token_count` first."""
        queue = self._register_generation(generation)
        for _ in range(token_limit):
            with self._lock:
                if not queue:
                    self._run_step()
                token_id = queue.popleft()
            if token_id == self._renderer.format.eos:
                return
            yield token_id
        logger.warning("A reply was stopped at %d tokens, by max_new_tokens or the model's context.", token_limit)

    def _run_step(self) -> None:
        running = [state for state, queue in self._token_queues.items() if state.remaining_token_count and not queue]
        all_logits = self._engine.compute_next_token_logits(running, self._precision)
        for generation, logits in zip(running, all_logits, strict=True):
            size = min(len(logits), len(self.allowed_token_mask))
            token_id = int(np.where(self.allowed_token_mask[:size], logits[:size], -np.inf).argmax())
            generation.token_ids.append(token_id)
            generation.remaining_token_count -= 1
            if token_id == self._renderer.format.eos:
                generation.remaining_token_count = 0
            self._token_queues[generation].append(token_id)
