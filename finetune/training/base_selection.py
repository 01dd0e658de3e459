"""`--model_name_or_path auto`: choosing among English encoders, a multilingual one and the decoder."""

import logging
import math
import re
from collections.abc import Callable

from finetune.data.groups import has_many_instructions
from finetune.errors import InputError
from finetune.schema.labels import format_label_words
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row
from finetune.text.traces import is_call_prompt
from finetune.training.backbone import Backbone
from finetune.training.config import TrainConfig
from finetune.training.data import needs_reply
from finetune.training.hyperparameters import FEW_ROWS, FEW_ROWS_PER_LABEL

logger = logging.getLogger(__name__)

ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LARGE_ENGLISH_ENCODER = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENCODER_LAYERS = 6
_ENCODER_TOKENS = 512
_MIN_ROWS_TO_LEARN_REASONING = 200
_SUFFICIENT_ACCURACY = 0.95
_MAX_NON_ASCII_LETTERS = 0.3
_MAX_SPLIT_WORDS = 0.25  # an English vocabulary splits about 5% of English words, and 40% or more of other languages'


class BaseSelector:
    """Downloads only plausible candidates, and skips any that is unavailable or too short for the rows."""

    def __init__(
        self, config: TrainConfig, rows: list[Row], protocol: Protocol, open_backbone: Callable[[str], Backbone]
    ) -> None:
        self._config = config
        self._rows = [row for row in rows if not row.out_of_scope]
        self._protocol = protocol
        self._open_backbone = open_backbone
        texts = [row.input for row in self._rows[:: 1 + len(rows) // 500]]
        self._sample_text = " ".join(text[:500] for text in texts or map(format_label_words, protocol.labels))

    def select_backbone(self) -> Backbone:
        backbone, reason = self._select_with_reason()
        logger.info("Base model: %s, since %s.", backbone.base.name_or_path, reason)
        return backbone

    def _select_with_reason(self) -> tuple[Backbone, str]:
        if reason := self._find_decoder_requirement():
            return self._open_backbone(DECODER), reason
        encoder, reason = self._select_encoder()
        if encoder is None:
            return self._open_backbone(DECODER), reason
        probe = encoder.probe_result[0]
        if probe.is_lexical or encoder.data.inputs.trained_on_objects:
            return encoder, reason
        if len(self._rows) < _MIN_ROWS_TO_LEARN_REASONING:
            return encoder, reason
        if (decoder := self._try_backbone(DECODER)) is None:
            return encoder, reason
        decoder_probe = decoder.probe_result[0]
        # With enough rows a tuned decoder gains more over its probe than an encoder does.
        standard_error = math.sqrt(0.5 / min(probe.sample_size, decoder_probe.sample_size))
        if len(self._rows) < FEW_ROWS and probe.accuracy > decoder_probe.accuracy + standard_error:
            return encoder, f"its probe scores {probe.accuracy:.0%} against the decoder's {decoder_probe.accuracy:.0%}"
        return decoder, f"an encoder's probe scores only {probe.accuracy:.0%}, so the labels need more than wording"

    def _find_decoder_requirement(self) -> str:
        config = self._config
        requirements = {
            "the rows have replies to learn": any(needs_reply(row, self._protocol, config) for row in self._rows),
            "--head token needs a decision token": config.head == "token",
            "--quantize_bits is for large decoders": config.bits,
            "--model_revision was passed": config.model_revision,
            "--decision_layer is above an encoder's top": (config.requested_layer or 0) > _ENCODER_LAYERS,
            "--max_length is above an encoder's limit": (config.max_length or 0) > _ENCODER_TOKENS,
            "the rows are tool calls": any(is_call_prompt(row.instruction, row.input) for row in self._rows),
            "the input is judged against many instructions": has_many_instructions(self._rows),
        }
        return next((reason for reason, applies in requirements.items() if applies), "")

    def _select_encoder(self) -> tuple[Backbone | None, str]:
        letters = [character for character in self._sample_text if character.isalpha()]
        is_other_script = sum(not letter.isascii() for letter in letters) > _MAX_NON_ASCII_LETTERS * len(letters)
        if is_other_script:
            multilingual = self._try_backbone(MULTILINGUAL_ENCODER)
            return multilingual, "the text is not English" if multilingual else "no encoder fits these rows"
        if not self._rows and not self._config.requested_layer and (large := self._try_backbone(LARGE_ENGLISH_ENCODER)):
            return large, "it learns best from label names and descriptions alone"
        english = self._try_backbone(ENGLISH_ENCODER)
        if english is None:
            return None, "no encoder fits these rows"
        if not self._rows:
            return english, "there are only label names and descriptions to learn from"
        probe = english.probe_result[0]
        if self._measure_split_words(english) > _MAX_SPLIT_WORDS:
            challenger = self._try_backbone(MULTILINGUAL_ENCODER)
        elif self._may_need_large_encoder(english):
            challenger = self._try_backbone(LARGE_ENGLISH_ENCODER)
        else:
            challenger = None
        if challenger and challenger.probe_result[0].squared_error < probe.squared_error:
            return challenger, f"its cross-validated probe has a lower error than that of the faster {ENGLISH_ENCODER}"
        return english, f"it is the fastest, and its cross-validated probe scores {probe.accuracy:.0%}"

    def _may_need_large_encoder(self, english: Backbone) -> bool:
        """With few rows the encoder stays frozen, so only a better encoder can add accuracy."""
        has_few_rows = len(self._rows) < min(FEW_ROWS, FEW_ROWS_PER_LABEL * self._protocol.logit_count)
        is_open_choice = not self._config.requested_layer and not english.data.inputs.trained_on_objects
        return has_few_rows and is_open_choice and english.probe_result[0].accuracy < _SUFFICIENT_ACCURACY

    def _measure_split_words(self, english: Backbone) -> float:
        words = re.findall(r"[^\W\d_]{3,}", self._sample_text)
        return sum(len(ids) > 1 for ids in english.data.renderer.encode(words)) / max(len(words), 1)

    def _try_backbone(self, name: str) -> Backbone | None:
        try:
            backbone = self._open_backbone(name)
        except InputError as error:
            logger.info("Not using %s. %s", name, str(error).splitlines()[0])
            return None
        is_cut_short = not self._config.max_length and any(item.prompt.truncated for item in backbone.data.examples)
        return None if backbone.is_encoder and is_cut_short else backbone
