"""ONNX export of an embedding model, validated against the source model before it is saved."""

import shutil
from pathlib import Path

import numpy as np
import torch

from finetune.checkpoint.embedding_model import EXPORT_MANIFEST, find_model, write_export_manifest
from finetune.checkpoint.format import TOKENIZER
from finetune.errors import InputError
from finetune.export.graph import save_graph
from finetune.retrieval.data import Corpus, Query
from finetune.retrieval.embedder import CALIBRATION_TEXTS, Embedder
from finetune.retrieval.index import Index
from finetune.retrieval.sentence_transformers_encoder import SentenceTransformersEncoder
from finetune.utils.atomic_io import stage_directory

VECTOR_TOLERANCE = 1e-3
RANKING_TOLERANCE = 0.005


def export_embedder(model_path: str, output_dir: str, int8_data: tuple[list[Query], Corpus] | None = None) -> None:
    """Export an embedding model to ONNX.

    Args:
        model_path: A sentence-transformers directory or Hub id.
        output_dir: A new or empty directory.
        int8_data: If given, the export is quantized to int8, and its ranking is checked on these queries and passages.

    Raises:
        InputError: If the export's vectors or, for int8, its ranking metrics exceed the tolerance. Nothing is saved.
    """
    model_directory = find_model(model_path)
    if (model_directory / EXPORT_MANIFEST).is_file():
        raise InputError(f"{model_directory} is already an export. Pass its source model as --model_path.")
    with stage_directory(Path(output_dir)) as staging_directory:
        source = Embedder.from_pretrained(model_path, quantize_bits="none", device="cpu", compile=False)
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=source.settings.max_length)}
        example_inputs = {
            "input_ids": torch.ones(2, 3, dtype=torch.long),
            "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]]),
        }
        encoder = SentenceTransformersEncoder(model_directory, "cpu")
        save_graph(encoder, example_inputs, (axes, axes), "vectors", staging_directory, int8=int8_data is not None)
        shutil.copyfile(model_directory / TOKENIZER, staging_directory / TOKENIZER)
        write_export_manifest(staging_directory, source.settings)
        exported = Embedder.from_pretrained(staging_directory, device="cpu")
        if int8_data is None:
            _check_vectors(source, exported)
        else:
            _check_ranking(source, exported, *int8_data)


def _check_vectors(source: Embedder, exported: Embedder) -> None:
    texts = [*CALIBRATION_TEXTS, " ".join(CALIBRATION_TEXTS * 3)]
    sequences = [chunk for chunks in source.tokenizer.encode_chunks(texts) for chunk in chunks]
    max_error = np.abs(exported.encode_ids(sequences) - source.encode_ids(sequences)).max()
    if not max_error <= VECTOR_TOLERANCE:
        raise InputError(
            f"the export's vectors differ from the model's by {max_error:.2g}, against a tolerance of "
            f"{VECTOR_TOLERANCE}, so it was not saved."
        )


def _check_ranking(source: Embedder, exported: Embedder, queries: list[Query], corpus: Corpus) -> None:
    source_metrics = Index.build(source, corpus).evaluate(queries)
    exported_metrics = Index.build(exported, corpus).evaluate(queries)
    for name in ("recall_at_5", "mrr"):
        if exported_metrics[name] < source_metrics[name] - RANKING_TOLERANCE:
            raise InputError(
                f"int8 lowers {name} from {source_metrics[name]:.3f} to {exported_metrics[name]:.3f}, so the export "
                "was not saved. Export without --quantize_bits."
            )
