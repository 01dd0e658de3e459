"""Renders rows as token ids, for training, inference and exports alike.

    prefix  instruction \\n  input  <EOS> <DECISION>  [LABEL] \\n reply <EOS>

An encoder reads `prefix  instruction  input  [SEP]`, with no added tokens.
The instruction and the input are tokenized separately, so that one instruction always gives the same ids.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from finetune.errors import InputError
from finetune.schema.row import Row
from finetune.text.instructions import InstructionPolicy
from finetune.text.structured import canonicalize_input, flatten_input

DECISION_TOKEN = "<DECISION>"
MAX_CHARACTERS_PER_TOKEN = 64  # longer text is refused without tokenizing all of it

TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class PromptFormat:
    """Fixed at training time, so that no later change to a chat template moves a checkpoint's ids."""

    prefix_ids: list[int]
    eos: int
    decision: int
    labels: dict[str, int]
    max_length: int
    context_length: int
    """The base model's own limit, which a reply may run up to."""
    truncate: bool = False
    instruction: str = ""
    """Given to rows that have none."""
    is_encoder: bool = False
    """Then `eos` and `decision` are both the tokenizer's closing token, and `labels` is empty."""
    omit_instruction: bool = False
    """An instruction that all rows share would only dilute an encoder's embedding."""
    sort_keys: bool = True
    """Render an input that is a JSON object with sorted keys. False for formats 1 to 3."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "opening": self.prefix_ids,
            "eos": self.eos,
            "decision": self.decision,
            "labels": self.labels,
            "max_length": self.max_length,
            "context_length": self.context_length,
            "truncate": self.truncate,
            "instruction": self.instruction,
            "encoder": self.is_encoder,
            "omit_instruction": self.omit_instruction,
            "sort_keys": self.sort_keys,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> PromptFormat:
        keys = "opening eos decision labels max_length context_length truncate instruction encoder omit_instruction"
        return cls(*(stored[key] for key in [*keys.split(), "sort_keys"]))

    @property
    def new_ids(self) -> list[int]:
        """The added tokens, in the order of a checkpoint's `token_rows`."""
        return [] if self.is_encoder else [self.decision, *(self.labels[label] for label in sorted(self.labels))]


@dataclass(frozen=True, slots=True)
class Prompt:
    prefix_ids: TokenIds
    instruction: TokenIds
    input_ids: TokenIds
    """The input and EOS: the tokens that a pooled head averages."""
    decision: int
    truncated: bool = False
    texts: tuple[str, str] = field(default=("", ""), repr=False, compare=False)
    """The instruction and the input."""

    @property
    def ids(self) -> TokenIds:
        return (*self.prefix_ids, *self.instruction, *self.input_ids, self.decision)

    def __len__(self) -> int:
        return len(self.prefix_ids) + len(self.instruction) + len(self.input_ids) + 1


class Renderer:
    def __init__(
        self, tokenizer_json: str, prompt_format: PromptFormat, policy: InstructionPolicy | None = None
    ) -> None:
        self.format = prompt_format
        self.policy = policy or InstructionPolicy((), accepts_any=True, accepts_calls=True)
        self._prefix_ids = tuple(prompt_format.prefix_ids)
        spec = json.loads(tokenizer_json)
        # Templates have control tokens that are not marked special, such as <think>. Text must not make those either.
        for token in spec["added_tokens"]:
            token["special"] = token["special"] or token["content"].startswith(("<", "["))
        self._tokenizer = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        if not prompt_format.is_encoder:
            self._check_tokens()
        self._tokenizer.encode_special_tokens = True
        unknown = (spec["model"].get("unk_token"), spec["model"].get("unk_id"))
        self.control_ids = frozenset(
            token["id"]
            for token in spec["added_tokens"]
            if token["special"] and token["content"] not in unknown and token["id"] != unknown[1]
        )
        self.vocabulary_size = self._tokenizer.get_vocab_size()
        self._encode_instruction = lru_cache(maxsize=256)(lambda text: self.encode([text + "\n"])[0] if text else ())

    def _check_tokens(self) -> None:
        expected = {DECISION_TOKEN: self.format.decision, **self.format.labels}
        added = self._tokenizer.get_added_tokens_decoder()
        for token, token_id in expected.items():
            ids = self._tokenizer.encode(token, add_special_tokens=False).ids
            if ids != [token_id] or token_id not in added or added[token_id].content != token:
                raise InputError(
                    f"{token} must be the single token {token_id}, but the tokenizer gives {ids}. "
                    "Use the tokenizer that was saved with the checkpoint."
                )

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        """Return the ids of each text. None of them is a control token."""
        if len(texts) == 1:  # waking the tokenizer's threads costs more than one text does
            encodings = [self._tokenizer.encode(texts[0], add_special_tokens=False)]
        else:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [self._replace_control_ids(encoding.ids) for encoding in encodings]

    def _replace_control_ids(self, ids: list[int]) -> TokenIds:
        if self.control_ids.isdisjoint(ids):
            return tuple(ids)
        # Some vocabularies hold their control tokens as ordinary subwords too. Those are encoded letter by letter.
        replaced_ids: list[int] = []
        for token_id in ids:
            if token_id in self.control_ids:
                letters = self._tokenizer.encode_batch(list(str(self._tokenizer.id_to_token(token_id))), False, False)
                replaced_ids += [
                    token_id for letter in letters for token_id in letter.ids if token_id not in self.control_ids
                ]
            else:
                replaced_ids.append(token_id)
        return tuple(replaced_ids)

    def render(self, rows: Sequence[Row]) -> list[Prompt]:
        """Raises `InputError` for all the rows that are too long, unless the format truncates."""
        prompt_format = self.format
        closing = () if prompt_format.is_encoder else (prompt_format.eos,)
        fixed_count = len(self._prefix_ids) + len(closing) + 1
        budget = prompt_format.max_length - fixed_count
        max_characters = prompt_format.max_length * MAX_CHARACTERS_PER_TOKEN
        inputs = [_cut_middle(row.input, max_characters) for row in rows]
        if prompt_format.sort_keys:
            inputs = list(map(canonicalize_input, inputs))
        all_input_ids = self.encode(list(map(flatten_input, inputs)) if prompt_format.is_encoder else inputs)
        prompts = []
        errors = []
        for row, text, input_ids in zip(rows, inputs, all_input_ids, strict=True):
            instruction = self._resolve_instruction(row)
            texts = _cut_middle(instruction, max_characters), text
            instruction_ids = self._encode_instruction(texts[0])
            token_count = len(instruction_ids) + len(input_ids)
            too_long = token_count > budget or max(len(instruction), len(row.input)) > max_characters
            if too_long and not prompt_format.truncate:
                errors.append(
                    f"{row.location}: the prompt is too long, at {token_count + fixed_count:,} tokens or more against "
                    f"a limit of {prompt_format.max_length:,}. Shorten it, or pass --truncate True to cut its middle."
                )
            elif too_long:
                instruction_ids = _cut_middle(instruction_ids, max(budget // 2, budget - len(input_ids)))
                input_ids = _cut_middle(input_ids, budget - len(instruction_ids))
            input_ids += closing
            prompts.append(
                Prompt(self._prefix_ids, instruction_ids, input_ids, prompt_format.decision, too_long, texts)
            )
        if errors:
            raise InputError("\n".join(errors))
        return prompts

    def _resolve_instruction(self, row: Row) -> str:
        try:
            instruction = self.policy.resolve_instruction(row.instruction, row.input) or self.format.instruction
        except InputError as error:
            raise InputError(f"{row.location}: {error}") from None
        return "" if self.format.omit_instruction else instruction

    def get_reply_prefix_ids(self, label: str) -> TokenIds:
        """Return the tokens between the decision token and the reply."""
        return (self.format.labels[label], *self.encode(["\n"])[0])

    def render_reply(self, row: Row, prompt: Prompt) -> TokenIds:
        """Return the training targets that follow `prompt`, or () if `row` has no reply."""
        if not row.reply:
            return ()
        ids = (*self.get_reply_prefix_ids(row.label), *self.encode([row.reply])[0], self.format.eos)
        remaining_token_count = self.format.max_length - len(prompt)
        if len(ids) > remaining_token_count and not self.format.truncate:
            raise InputError(
                f"{row.location}: the prompt and reply are too long, at {len(prompt) + len(ids):,} tokens against a "
                f"limit of {self.format.max_length:,}. Shorten them, or pass --truncate True."
            )
        return ids[:remaining_token_count]

    def decode(self, ids: Iterable[int]) -> Iterator[str]:
        """Yield text deltas for `ids`, never split inside a character."""
        stream = DecodeStream(skip_special_tokens=False)
        return filter(None, (stream.step(self._tokenizer, token_id) for token_id in ids))


def _cut_middle[Items: (str, TokenIds)](items: Items, max_length: int) -> Items:
    """Keep both ends: a prompt's start says what it is, and its end is the latest."""
    return (
        items
        if len(items) <= max_length
        else items[: max_length // 2] + items[len(items) - (max_length - max_length // 2) :]
    )
