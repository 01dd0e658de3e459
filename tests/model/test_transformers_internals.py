"""Each private transformers API that the package uses still behaves as it assumes."""

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, TrainingArguments

from finetune.model import transformers_internals as internals


def test_get_attention_implementation_returns_the_loaded_one(base):
    model = AutoModelForCausalLM.from_pretrained(base(), attn_implementation="eager")
    assert internals.get_attention_implementation(model) == "eager"


def test_set_attention_implementation_applies_to_every_layer(base):
    masks = []

    def record_mask(_module, query, _key, _value, mask, **_):
        masks.append(mask)
        return query.transpose(1, 2), None

    AttentionInterface.register("record_mask", record_mask)
    model = AutoModelForCausalLM.from_pretrained(base())
    internals.set_attention_implementation(model, "record_mask")
    model(torch.tensor([[2, 3, 4]]))
    assert masks == [None] * model.config.num_hidden_layers


def test_disable_data_parallel_limits_n_gpu_to_one(tmp_path):
    arguments = TrainingArguments(tmp_path, use_cpu=True, per_device_train_batch_size=8)
    arguments._n_gpu = 4
    assert arguments.train_batch_size == 32
    internals.disable_data_parallel(arguments)
    assert (arguments.n_gpu, arguments.train_batch_size) == (1, 8)


def test_control_token_markers_are_not_characters_of_a_label():
    markers = internals.get_control_token_markers()
    assert markers and not any(character.isprintable() for character in markers)
