"""The back end for any embedding model, and the one that is trained: sentence-transformers itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from finetune.data.batching import pad_token_ids
from finetune.errors import require_extra
from finetune.model.device import disable_cudnn_attention, select_device
from finetune.model.threads import limit_threads_to_idle_cores

with require_extra("embed"):
    from sentence_transformers import SentenceTransformer


class SentenceTransformersEncoder(torch.nn.Module):
    def __init__(self, directory: Path, device: str) -> None:
        super().__init__()
        model_options = {"dtype": torch.float32, "use_kernels": False}
        options: dict[str, Any] = {"local_files_only": True, "model_kwargs": model_options}
        self.model: Any = SentenceTransformer(str(directory), device=str(select_device(device)), **options)
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        features = self.model({"input_ids": input_ids, "attention_mask": attention_mask})
        return normalize(features["sentence_embedding"].float())

    def compute_embeddings(self, sequences: Sequence[list[int]]) -> Tensor:
        """Return differentiable unit vectors [sequences, dimension] for unpadded token ids."""
        input_ids, attention_mask = (
            torch.from_numpy(array).to(self.model.device) for array in pad_token_ids(sequences)
        )
        return self(input_ids, attention_mask)

    @torch.no_grad()
    @limit_threads_to_idle_cores()
    @disable_cudnn_attention()
    def encode_batch(self, sequences: Sequence[list[int]]) -> np.ndarray:
        return self.compute_embeddings(sequences).cpu().numpy()
