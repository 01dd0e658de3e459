"""Tokenization for embedding models, shared by training and inference. It never truncates."""

from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from finetune.checkpoint.embedding_model import EmbeddingSettings
from finetune.errors import InputError
from finetune.text.tokenization import MAX_CHARACTERS_PER_TOKEN
from finetune.utils.sanitize import sanitize_text

_OVERLAP_DIVISOR = 8  # consecutive chunks share an eighth of their tokens


class EmbeddingTokenizer:
    def __init__(self, tokenizer_json: str, settings: EmbeddingSettings) -> None:
        self._settings = settings
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in the input is tokenized as ordinary text

    def encode_texts(self, texts: Sequence[str], kind: str, locations: Sequence[str] = ()) -> list[list[int]]:
        """Tokenize texts that must each fit in one sequence.

        Args:
            texts: They are sanitized first.
            kind: Selects the model's prompt: `query`, `document`, or empty for the default.
            locations: Identifies each text in errors. By default its number does.

        Returns:
            The token ids of each text, with the prompt and the special tokens.

        Raises:
            InputError: If `kind` is unknown, or any text is empty or longer than the model's maximum length.
        """
        if kind not in ("", "query", "document"):
            raise InputError(f"kind must be 'query', 'document' or empty, got {kind!r}.")
        max_length = self._settings.max_length
        max_characters = max_length * MAX_CHARACTERS_PER_TOKEN
        texts = [sanitize_text(text) for text in texts]
        sequences = self._tokenize_batch([text[:max_characters] for text in texts], kind)
        errors = []
        for index, (text, token_ids) in enumerate(zip(texts, sequences, strict=True)):
            location = locations[index] if locations else f"text {index + 1}"
            if not text:
                errors.append(f"{location}: the text is empty. Fill it in.")
            elif len(token_ids) > max_length or len(text) > max_characters:
                errors.append(f"{location}: the text is over the model's {max_length} tokens. Shorten or split it.")
        if errors:
            raise InputError("\n".join(errors))
        return sequences

    def encode_chunks(self, passages: Sequence[str]) -> list[list[list[int]]]:
        """Return the token ids of each passage's chunks: one if it fits, otherwise overlapping ones that cover it."""
        sequences = self._tokenize_batch([sanitize_text(text) for text in passages], "document")
        return [
            [token_ids] if len(token_ids) <= self._settings.max_length else list(self._split_into_chunks(token_ids))
            for token_ids in sequences
        ]

    def _split_into_chunks(self, token_ids: list[int]) -> Iterator[list[int]]:
        """Every chunk repeats the prompt and the special tokens at both ends."""
        prompt = self._settings.prompts["document"]
        special_mask = self._tokenizer.encode(prompt.rstrip() or "a").special_tokens_mask
        suffix_length = special_mask[::-1].index(0)
        prefix_length = len(special_mask) - suffix_length if prompt else special_mask.index(0)
        suffix_start = len(token_ids) - suffix_length
        content_ids = token_ids[prefix_length:suffix_start]
        chunk_length = self._settings.max_length - prefix_length - suffix_length
        overlap = chunk_length // _OVERLAP_DIVISOR
        for start in range(0, len(content_ids) - overlap, chunk_length - overlap):
            yield token_ids[:prefix_length] + content_ids[start : start + chunk_length] + token_ids[suffix_start:]

    def _tokenize_batch(self, texts: list[str], kind: str) -> list[list[int]]:
        texts = [self._settings.prompts.get(kind, "") + text for text in texts]
        if self._settings.lower_case:
            texts = [text.lower() for text in texts]
        if len(texts) == 1:  # the thread pool's overhead exceeds the time for one text
            return [self._tokenizer.encode(texts[0]).ids]
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
