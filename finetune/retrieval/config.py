"""The options of `finetune embed train`."""

from dataclasses import dataclass

from finetune.errors import InputError
from finetune.utils.options import declare_option

_POOLING_CHOICES = ("auto", "mean", "eos")
_MAX_HELD_OUT_FRACTION = 0.4


@dataclass
class EmbedConfig:
    dataset_path: str = declare_option("", "rows with `query`, and `positive_ids` or the passage's text as `positive`")
    corpus_path: str | None = declare_option(None, "rows with `id` and `text`")
    output_dir: str = declare_option("", "a new or empty directory")
    model_name_or_path: str = declare_option(
        "sentence-transformers/all-MiniLM-L6-v2", "the base model: an encoder or a decoder"
    )
    pooling: str = declare_option(
        "auto", "auto keeps the model's pooling, which is eos for decoders", *_POOLING_CHOICES
    )
    temperature: float = declare_option(0.05, "temperature of the contrastive loss")
    adaptive_temperature: bool = declare_option(
        False, "derive the temperature from the standard deviation of each batch's similarities"
    )
    domain_terms: str | None = declare_option(None, "a file with one term per line; each is added as a single token")
    mlm_steps: int = declare_option(0, "masked-LM steps that pretrain the embeddings of --domain_terms")
    freeze_embeds: bool = declare_option(False, "do not train the token embedding table")
    num_train_epochs: int = declare_option(3, "number of epochs; the one with the best held-out MRR is saved")
    per_device_train_batch_size: int = declare_option(32, "queries per step; their passages are in-batch negatives")
    learning_rate: float = declare_option(5e-5, "peak learning rate")
    held_out_share: float = declare_option(0.15, "fraction of queries to hold out, split by passage")
    device: str = declare_option("auto", "auto, cpu, cuda or cuda:N")
    seed: int = declare_option(0, "random seed for the split and the shuffling")

    def __post_init__(self) -> None:
        if not self.dataset_path:
            raise InputError("no data was given. Pass --dataset_path FILE.")
        if not self.output_dir:
            raise InputError("no output directory was given. Pass --output_dir DIRECTORY.")
        if self.pooling not in _POOLING_CHOICES:
            raise InputError(f"--pooling must be one of {', '.join(_POOLING_CHOICES)}, got {self.pooling!r}.")
        if self.mlm_steps and not self.domain_terms:
            raise InputError("--mlm_steps trains the embeddings of --domain_terms. Pass --domain_terms FILE.")
        if self.per_device_train_batch_size < 2:
            raise InputError(
                f"--per_device_train_batch_size must be at least 2, got {self.per_device_train_batch_size}."
            )
        if not 0 <= self.held_out_share <= _MAX_HELD_OUT_FRACTION:
            raise InputError(f"--held_out_share must be from 0 to {_MAX_HELD_OUT_FRACTION}, got {self.held_out_share}.")
        positive_options = {
            "--temperature": self.temperature,
            "--learning_rate": self.learning_rate,
            "--num_train_epochs": self.num_train_epochs,
        }
        for flag, value in positive_options.items():
            if not value > 0:
                raise InputError(f"{flag} must be above 0, got {value}.")
