"""`Embedder`: texts to unit vectors, by the fastest of three back ends that supports the model."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from finetune.checkpoint.embedding_model import EXPORT_MANIFEST, EmbeddingSettings, find_model, read_json
from finetune.checkpoint.format import ONNX_MODEL, TOKENIZER
from finetune.data.batching import batch_by_length, pad_token_ids
from finetune.errors import InputError, require_extra
from finetune.retrieval.tokenization import EmbeddingTokenizer
from finetune.utils.forking import create_fork_safe_lock
from finetune.utils.preemption import yield_to_scheduler

EncodeBatch = Callable[[Sequence[list[int]]], np.ndarray]

# The texts are fixed, so that int8 activation scales are the same at every load.
CALIBRATION_TEXTS = (
    "Can I get a refund after 30 days?",
    "hello",
    "The tenant must give two months' written notice, unless the landlord agrees otherwise (section 4.2).",
    "Error 503: the upstream server timed out while reading response headers",
    "She has had a headache and blurred vision since Tuesday. Should she see a doctor?",
    "## Who can apply\n* You are over 18\n* You earn less than £25,000 a year\n* You live in the country",
    "def total(items): return sum(item.price for item in items)",
    "Où est la gare ? 请问车站在哪里？",
)


class Embedder:
    """A thread-safe embedding model. Create one with `from_pretrained`."""

    def __init__(
        self,
        source: str,
        settings: EmbeddingSettings,
        tokenizer: EmbeddingTokenizer,
        encode_batch: EncodeBatch,
        backend: str,
        max_batch_tokens: int = 1024,
    ) -> None:
        self.source = source
        self.settings = settings
        self.tokenizer = tokenizer
        self.backend = backend
        self._encode_batch = encode_batch
        self._max_batch_tokens = max_batch_tokens
        self._lock = create_fork_safe_lock()

    @classmethod
    def from_pretrained(
        cls,
        model_path: str | os.PathLike[str],
        *,
        quantize_bits: str | int | None = "auto",
        device: str = "auto",
        compile: bool | None = None,
        arena_mb: int = 1024,
    ) -> Embedder:
        """Load an embedding model.

        Args:
            model_path: A sentence-transformers directory or Hub id, or an ONNX export.
            quantize_bits: `auto`, `none` or 8. `auto` selects int8 where it is faster and preserves the vectors.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            compile: True compiles now and False never. None compiles in the background under sustained load.
            arena_mb: The limit on an ONNX export's working memory.

        Raises:
            InputError: If an option is invalid, or the model is missing, damaged or unsupported.
        """
        bits = str(quantize_bits).lower()
        if bits not in ("auto", "none", "8"):
            raise InputError(f"--quantize_bits must be auto, none or 8 for an embedding model, got {bits!r}.")
        source = os.fspath(model_path)
        directory = find_model(source)
        if Path(source).is_dir():
            source = str(directory.resolve())
        settings = EmbeddingSettings.read(directory)
        tokenizer = EmbeddingTokenizer((directory / TOKENIZER).read_text(encoding="utf-8"), settings)
        if (directory / EXPORT_MANIFEST).is_file():
            return cls(source, settings, tokenizer, _load_onnx_encoder(directory, device, arena_mb), "onnx")
        from finetune.model.device import bound_kernel_caches, get_token_budget, select_device
        from finetune.retrieval.native_encoder import NativeEncoder, is_covered

        bound_kernel_caches()
        config = read_json(directory / "config.json")
        torch_device = select_device(device)
        max_batch_tokens = get_token_budget(torch_device)
        if is_covered(config, settings.pooling):
            native_encoder = NativeEncoder(directory, config, str(settings.pooling), torch_device, compile)
            native_encoder.prepare_weights(bits, [chunks[0] for chunks in tokenizer.encode_chunks(CALIBRATION_TEXTS)])
            return cls(source, settings, tokenizer, native_encoder, native_encoder.precision, max_batch_tokens)
        from finetune.retrieval.sentence_transformers_encoder import SentenceTransformersEncoder

        encoder = SentenceTransformersEncoder(directory, device)
        return cls(source, settings, tokenizer, encoder.encode_batch, "stock", max_batch_tokens)

    @cached_property
    def dimension(self) -> int:
        """The length of a vector. The first access runs the model."""
        return len(self.encode("a"))

    def encode(self, texts: str | Sequence[str], kind: str = "") -> np.ndarray:
        """Embed texts.

        Args:
            texts: One text or several.
            kind: `query` or `document`, for models with a prompt for each. Empty selects the default prompt.

        Returns:
            Unit vectors [texts, dimension], or [dimension] for a single string.

        Raises:
            InputError: If `kind` is unknown, or a text is empty or longer than the model's maximum length.
        """
        if isinstance(texts, str):
            return self.encode([texts], kind)[0]
        return self.encode_ids(self.tokenizer.encode_texts(texts, kind))

    def encode_ids(self, sequences: Sequence[list[int]]) -> np.ndarray:
        """Return unit vectors [sequences, dimension] for token ids.

        Raises:
            FloatingPointError: If the model's output is not finite.
        """
        vectors = np.empty((0, 0), dtype=np.float32)
        for indices in batch_by_length(sequences, self._max_batch_tokens):
            yield_to_scheduler()
            with self._lock:
                batch_vectors = self._encode_batch([sequences[index] for index in indices])
            if not len(vectors):  # the first batch gives the dimension
                vectors = np.empty((len(sequences), batch_vectors.shape[1]), dtype=np.float32)
            vectors[indices] = batch_vectors
        if not np.isfinite(vectors).all():
            raise FloatingPointError("the model's embeddings contain NaN or infinity.")
        return vectors


def _load_onnx_encoder(directory: Path, device: str, arena_mb: int) -> EncodeBatch:
    with require_extra("onnx"):
        from finetune.inference.engines.onnx import open_session

    session = open_session(directory / ONNX_MODEL, device, arena_mb)

    def encode_batch(sequences: Sequence[list[int]]) -> np.ndarray:
        input_ids, attention_mask = pad_token_ids(sequences)
        (vectors,) = session.run(None, {"input_ids": input_ids, "attention_mask": attention_mask})
        return np.asarray(vectors)

    return encode_batch
