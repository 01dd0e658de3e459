"""Recent model families, as tiny random models in the layouts that their repositories use."""

import numpy as np
import pytest
import torch
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from finetune import Decider
from finetune.checkpoint.format import WEIGHTS
from finetune.data.rows import parse_requests
from finetune.inference.engines.base import FULL_PRECISION, GenerationState
from finetune.model.decision_model import load_language_model
from finetune.model.packing import Example
from finetune.model.weights import restore_model
from tests.support import TOLERANCES, Reference, compute_logits, compute_relative_error, make_rows, run_training

SIZES = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 256, "initializer_range": 0.1,
    "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1,
}  # fmt: skip
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
}
QWEN4 = {
    "layer_types": ["linear_attention", "indexed_attention"] * 2, "hc_lowrank": 8, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2, "indexer_n_heads": 2,
    "indexer_head_dim": 16, "indexer_budget": 64,
}  # fmt: skip
NEMOTRON = {
    "layers_block_type": ["linear_attention", "full_attention", "mlp", "linear_attention"], "ssm_state_size": 8,
    "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "chunk_size": 8,
}  # fmt: skip
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16}
# By model_type: the model_type of the text config, its options, and the multimodal wrapper's other options.
FAMILIES = {
    "gemma4": ("gemma4_text", GEMMA | {"global_head_dim": 32}, {}),
    "gemma3n": ("gemma3n_text", GEMMA | {"laurel_rank": 4}, {}),
    "qwen4": ("qwen4_text", QWEN4, {"vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 1}}),
    "mistral3": ("ministral3", {}, {"vision_config": VISION | {"model_type": "pixtral"}, "image_token_index": 999}),
    "nemotron_h": ("nemotron_h", NEMOTRON, None),
}
DECISION_LAYER = 3
TEXTS = ["yes", "never stop the order please, it is wrong and bad for the user", "which file is that"]


def create_model(directory, family, tokenizer_directory):
    """Save a base model in `directory`, and return the model in memory, which the loader under test never touches."""
    text_type, text_options, wrapper_options = FAMILIES[family]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory)
    options = SIZES | text_options | {"vocab_size": len(tokenizer)}
    if "hidden_size_per_layer_input" in options:
        options["vocab_size_per_layer_input"] = len(tokenizer)
    config = AutoConfig.for_model(text_type, **options)
    wrapper_config = None
    if wrapper_options is not None:
        wrapper_config = AutoConfig.for_model(family, text_config=config.to_dict(), **wrapper_options)
    torch.manual_seed(0)
    has_text_weights_only = family in ("gemma3n", "nemotron_h")  # Gemma 3n's image encoder needs timm.
    if has_text_weights_only:
        model = AutoModelForCausalLM.from_config(config)
    else:
        model = AutoModelForImageTextToText.from_config(wrapper_config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # Constant initial values would hide a skipped operation.
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    if family == "gemma3n":
        weights_path = directory / "model.safetensors"
        weights = {
            name.replace("model.", "model.language_model.", 1): value for name, value in load_file(weights_path).items()
        }
        save_file({name: value.clone() for name, value in weights.items()}, weights_path)
        wrapper_config.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model.eval()


class PlainModel(Reference):
    """`Reference` for a model in memory. It reads the decision layer by running the decoder without the later ones."""

    @torch.no_grad()
    def __init__(self, checkpoint, lm):
        self.checkpoint = checkpoint
        self.lm = lm
        weights = load_file(checkpoint.get_file_path(WEIGHTS))
        self.head = {name.removeprefix("head."): value for name, value in weights.items()}
        original_size = len(lm.get_input_embeddings().weight)
        token_ids = checkpoint.prompt_format.new_ids
        lm.resize_token_embeddings(max(token_ids) + 1, mean_resizing=False)
        for parameter in lm.parameters():
            if len(parameter.shape) == 2 and len(parameter) == max(token_ids) + 1:
                parameter[original_size:] = 0
        lm.get_input_embeddings().weight[token_ids] = weights["token_rows"]
        self.max_update = 0.0
        for name, parameter in lm.named_parameters():
            name = name.replace("model.language_model.", "model.") if lm.config.model_type == "qwen4" else name
            down_name = name.replace(".weight", ".lora_A.weight")
            if down_name != name and down_name in weights:
                update = 2 * weights[down_name.replace("lora_A", "lora_B")].float() @ weights[down_name].float()
                parameter += update
                self.max_update = max(self.max_update, float(update.abs().max()))

    @torch.no_grad()
    def compute_label_logits(self, prompts):
        decoder = self.lm.get_decoder()
        all_layers = decoder.layers
        decoder.layers = all_layers[:DECISION_LAYER]
        states = [decoder(torch.tensor([prompt.ids]), use_cache=False).last_hidden_state[0] for prompt in prompts]
        decoder.layers = all_layers
        logits = [
            self.apply_head(hidden[-1], hidden[-1 - len(prompt.input_ids) : -1])
            for prompt, hidden in zip(prompts, states, strict=True)
        ]
        return torch.stack(logits).numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_trained_model_matches_plain_forward_pass(base, tmp_path, family):
    lm = create_model(tmp_path / "base", family, base())
    trainer = {"max_steps": 3, "learning_rate": 5e-3}
    rows = make_rows(30, replies=True)
    checkpoint = run_training(tmp_path / "base", tmp_path / "run", rows, trainer, decision_layer=DECISION_LAYER)
    reference = PlainModel(checkpoint, lm)
    assert reference.max_update > 1e-3

    decider = Decider.from_pretrained(checkpoint.folder, quantize_bits="none")
    prompts = decider.renderer.render(parse_requests(TEXTS))
    expected = reference.compute_label_logits(prompts)
    assert compute_relative_error(compute_logits(decider, prompts), expected) < 1e-3

    prefix_ids = decider.renderer.get_reply_prefix_ids("[REJECT]")
    generations = [GenerationState(prompt, list(prefix_ids), 4) for prompt in prompts]
    for _ in range(2):  # the prefill, then one step from the KV cache
        actual = list(decider.engine.compute_next_token_logits(generations, FULL_PRECISION))
        for generation, logits in zip(generations, actual, strict=True):
            expected_logits = reference.compute_next_token_logits([*generation.prompt.ids, *generation.token_ids])
            np.testing.assert_allclose(logits, expected_logits, atol=1e-3)
            generation.token_ids.append(20)

    # A checkpoint without replies is loaded without its upper layers.
    weights = load_file(checkpoint.get_file_path(WEIGHTS))
    model = restore_model(checkpoint, tmp_path / "base", weights, torch.float32, {"": "cpu"}, None)
    model.drop_layers_above_decision()
    assert compute_relative_error(model([Example(prompt) for prompt in prompts])[0].numpy(), expected) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_4_bit_model_with_narrow_layers_matches_its_dequantized_weights(base, tmp_path, family):
    create_model(tmp_path, family, base())
    quantized = load_language_model(tmp_path, torch.float32, {"": "cpu"}, bits=4)
    reference = load_language_model(tmp_path, torch.float32, {"": "cpu"})
    for name, module in quantized.named_modules():
        if type(module).__name__ == "Linear4bit":
            reference.get_submodule(name).weight.copy_(dequantize_module_weight(module))
    input_ids = torch.arange(2, 40)[None]
    actual = quantized(input_ids).logits.numpy()
    assert compute_relative_error(actual, reference(input_ids).logits.numpy()) < TOLERANCES["bf16"]
