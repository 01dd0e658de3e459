"""Tokenizers that reproduce `Renderer` outside this package."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, normalizers, processors
from transformers import TokenizersBackend

from finetune.checkpoint.format import TOKENIZER, Checkpoint
from finetune.schema.row import Row
from finetune.utils.sanitize import REPLACEMENTS


def load_sanitizing_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """Return the checkpoint's tokenizer with the replacements of `sanitize_text` as its first normalizers.

    Normalizers run after special tokens are matched, so they cannot create one.
    """
    backend: Tokenizer = Tokenizer.from_file(str(checkpoint.get_file_path(TOKENIZER)))
    steps: list[normalizers.Normalizer] = [normalizers.Replace(old, new) for old, new in REPLACEMENTS.items()]
    steps += [normalizers.Replace(Regex(r"\r\n?"), "\n"), normalizers.NFC()]
    if backend.normalizer:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    return backend


def save_classifier_tokenizer(checkpoint: Checkpoint, pad_token_id: int, directory: Path) -> None:
    """Save a tokenizer whose post-processor builds the whole prompt.

    A single text is an input under the default instruction. A pair is an instruction with its newline, and an input.
    """
    renderer = checkpoint.create_renderer(truncate=True)
    prompt_format = checkpoint.prompt_format
    (empty_prompt,) = renderer.render([Row("the prompt template")])
    backend = load_sanitizing_tokenizer(checkpoint)
    backend.no_padding()
    backend.no_truncation()
    added_tokens = backend.get_added_tokens_decoder()
    control_tokens = [added_tokens[token_id] for token_id in sorted(renderer.control_ids)]
    for token in control_tokens:
        token.special = True
    backend.add_special_tokens(control_tokens)
    segments = {
        "prefix": empty_prompt.prefix_ids,
        "instruction": empty_prompt.instruction,
        "suffix": (*empty_prompt.input_ids, empty_prompt.decision),
    }
    backend.post_processor = processors.TemplateProcessing(
        single="prefix instruction $A suffix",
        pair="prefix $A $B:0 suffix",
        special_tokens=[
            {"id": name, "ids": list(ids), "tokens": list(map(backend.id_to_token, ids))}
            for name, ids in segments.items()
        ],
    )
    tokenizer = TokenizersBackend(
        tokenizer_object=backend,
        pad_token=backend.id_to_token(pad_token_id),
        padding_side="right",
        model_max_length=prompt_format.max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,
    )
    tokenizer.save_pretrained(directory)
