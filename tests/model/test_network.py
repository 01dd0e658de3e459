import copy

import pytest
import torch

from finetune.model.decision_model import DecisionModel, load_language_model
from finetune.model.heads import create_head
from finetune.model.lora import add_lora, patch_fused_cpu_modules
from finetune.model.packing import Example, split_by_tokens
from finetune.text.tokenization import Prompt
from tests.support import ARCHITECTURES


def make_examples():
    generator = torch.Generator().manual_seed(0)

    def sample_ids(count):
        return tuple(torch.randint(2, 300, (count,), generator=generator).tolist())

    instructions = [(), sample_ids(7), sample_ids(300)]
    sizes = [(3, 0), (20, 6), (1, 4), (150, 0), (40, 9), (9, 3), (600, 0)]
    return [
        Example(Prompt((0, 5), instructions[index % 3], sample_ids(input_length), 9), 0, sample_ids(reply_length))
        for index, (input_length, reply_length) in enumerate(sizes)
    ]


def load_model(directory):
    model = DecisionModel(load_language_model(directory, torch.float32, {"": "cpu"}))
    model.decision_layer = 2
    model.head = create_head("pooled", 64, 3)
    torch.nn.init.normal_(model.head.classifier.weight, std=0.05)
    return model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_batched_reply_loss_equals_unbatched_loss(base, architecture):
    model = load_model(base(architecture))
    examples = make_examples()
    losses = model(examples)[1]
    model.restore_default_attention()
    for example, loss in zip(examples, losses, strict=True):
        ids = torch.tensor([example.prompt.ids + example.reply])
        labels = torch.where(torch.arange(ids.shape[1]) >= len(example.prompt) + 2, ids, -100)
        expected = model.lm(ids, labels=labels).loss * (len(example.reply) - 2) if example.reply else torch.tensor(0.0)
        torch.testing.assert_close(loss, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma3_text"])
def test_packed_fused_gradients_equal_padded_gradients(base, architecture):
    reference = load_model(base(architecture))
    add_lora(reference.lm, reference.layers, 4, 8)
    for name, weight in reference.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    fused = copy.deepcopy(reference)
    reference.packs_sequences = False
    patch_fused_cpu_modules(fused.layers)
    for model in (reference, fused):
        logits, losses, _ = model(make_examples())
        (logits.square().sum() + losses.sum()).backward()
    for actual, expected in zip(fused.parameters(), reference.parameters(), strict=True):
        if expected.requires_grad:
            assert (actual.grad - expected.grad).norm() < 1e-3 * expected.grad.norm()


def test_examples_without_replies_exit_at_the_decision_layer(base):
    model = load_model(base())
    token_counts = []
    examples = [
        Example(Prompt((0,), (7,) * 20, (index + 2,) * 30, 9), 0, (3, 4, 5, 1) * (index == 5)) for index in range(8)
    ]
    for layer in model.layers:
        layer.mlp.register_forward_hook(lambda _module, _inputs, output: token_counts.append(output.shape[1]))
    model(examples)
    model(examples[:2])
    assert token_counts == [288, 288, 64, 64, 96, 96, 1, 1]


def test_forward_computes_a_shared_instruction_once_and_logits_only_for_replies(base):
    model = load_model(base())
    token_counts = []
    examples = [Example(Prompt((0,), (7,) * 200, (index + 2,) * 5, 9), 0, (3, 4, 5, 1)) for index in range(8)]
    for module in (model.layers[0], model.lm.lm_head):
        module.register_forward_hook(lambda _module, _inputs, output: token_counts.append(output.shape[1]))
    model(examples)
    assert token_counts == [288, 16]
    assert list(split_by_tokens(examples, 128, shared=True)) == [list(range(8))]
