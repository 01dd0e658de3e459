import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel, TokenizersBackend

from finetune.cli.main import main
from tests.support import FILLER, write_jsonl

LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture(scope="session")
def bert_directory(tmp_path_factory):
    """A tiny random BERT with no sentence-transformers files."""
    directory = tmp_path_factory.mktemp("bert")
    special_tokens = {name: f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    words = dict.fromkeys([*special_tokens.values(), *FILLER.split(), *LETTERS, *(f"##{letter}" for letter in LETTERS)])
    backend = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    TokenizersBackend(
        tokenizer_object=backend, model_max_length=48, **{f"{k}_token": v for k, v in special_tokens.items()}
    ).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=48, initializer_range=0.1, **sizes))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def data_flags(tmp_path_factory):
    """Flags for queries that share only two letters with their passages, among distractor words."""
    directory = tmp_path_factory.mktemp("rules")
    filler = FILLER.split()
    pairs = [f"{a} {b}" for index, a in enumerate(LETTERS[1:]) for b in LETTERS[index + 2 :]]
    corpus = [
        {"id": index, "text": f"{pair} {filler[index % 16]} {filler[index % 7]} {filler[index % 5]}"}
        for index, pair in enumerate(pairs)
    ]
    queries = [
        {"query": f"{filler[index % 13]} {filler[index % 11]} {pair}", "positive_ids": [str(index)]}
        for index, pair in enumerate(pairs)
    ]
    return (
        "--dataset_path",
        write_jsonl(directory / "queries.jsonl", queries),
        "--corpus_path",
        write_jsonl(directory / "corpus.jsonl", corpus),
    )


@pytest.fixture(scope="session")
def trained_directory(bert_directory, data_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained_directory") / "rules"
    flags = (
        "--model_name_or_path",
        bert_directory,
        "--output_dir",
        directory,
        "--learning_rate",
        3e-3,
        "--num_train_epochs",
        6,
    )
    assert main(["embed", "train", *map(str, (*data_flags, *flags))]) == 0
    return directory
