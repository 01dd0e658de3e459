"""A base model, loaded for one run's data."""

from functools import cached_property

import torch
from transformers import AutoConfig, TrainingArguments, set_seed

from finetune.checkpoint.base_model import BaseModelReference
from finetune.checkpoint.format import Checkpoint
from finetune.errors import InputError
from finetune.model.added_tokens import initialize_added_embeddings, install_added_embeddings
from finetune.model.decision_model import DecisionModel, load_language_model
from finetune.model.device import select_device
from finetune.model.encoder_model import EncoderModel, select_pooling
from finetune.model.heads import Head
from finetune.model.lora import disable_inference_only_kernel
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row
from finetune.training.arguments import select_dtype
from finetune.training.config import TrainConfig
from finetune.training.data import prepare_data
from finetune.training.probes import FeatureExtractor, LayerSelection


class Backbone:
    """Construction checks and tokenizes the rows. The weights load, and the probes run, on first use."""

    def __init__(
        self,
        base: BaseModelReference,
        config: TrainConfig,
        arguments: TrainingArguments,
        rows: list[Row],
        protocol: Protocol,
        previous: Checkpoint | None = None,
    ) -> None:
        self.base = base
        self._config = config
        self._arguments = arguments
        self._directory = base.get_directory()
        self.data = prepare_data(config, rows, protocol, self._directory, arguments.seed, previous)
        self.is_encoder = self.data.renderer.format.is_encoder
        if self.is_encoder and config.head == "token":
            raise InputError(f"--head token needs a decoder, and {base.name_or_path} is an encoder. Leave it out.")
        self.head_kind = select_pooling(self._directory) if self.is_encoder else config.head
        self._model_config = AutoConfig.from_pretrained(self._directory).get_text_config()
        self.layer_count: int = self._model_config.num_hidden_layers
        if (config.requested_layer or 0) > self.layer_count:
            raise InputError(
                f"--decision_layer must be 'auto' or between 1 and num_hidden_layers ({self.layer_count}), "
                f"got {config.decision_layer}."
            )

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype that the layers compute in."""
        return select_dtype(self._config.trainer, self._arguments.device, self._model_config.hidden_size)

    @cached_property
    def model(self) -> DecisionModel:
        set_seed(self._arguments.seed)
        device = select_device(str(self._arguments.device))
        # Frozen weights can be held in 16 bits, but trained ones need fp32.
        dtype = torch.float32 if self._config.method == "full" else self.dtype
        lm = load_language_model(self._directory, dtype, {"": device}, self.base.bits)
        disable_inference_only_kernel(lm)
        if self.is_encoder:
            return EncoderModel(lm)
        model = DecisionModel(lm)
        renderer = self.data.renderer
        install_added_embeddings(lm, renderer.format.new_ids, initialize_added_embeddings(lm, renderer))
        return model

    @cached_property
    def extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.model, self.head_kind, self.data)

    @cached_property
    def probe_result(self) -> tuple[LayerSelection, Head]:
        config = self._config
        return self.extractor.select_layer(config.requested_layer, config.method == "head", self._arguments.seed)
