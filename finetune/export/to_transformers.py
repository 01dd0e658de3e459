"""The transformers export: a causal model whose label logits are the head, for the stock decision pipeline."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TokenizersBackend, pipeline
from transformers.decision import DecisionConfig

from finetune.checkpoint.format import Checkpoint
from finetune.export.tokenizer import load_sanitizing_tokenizer
from finetune.model.decision_model import DecisionModel
from finetune.model.heads import TokenHead
from finetune.model.transformers_internals import get_control_token_markers
from finetune.schema.row import Row
from finetune.text.tokenization import DECISION_TOKEN

# The pipeline gives option i the logit of label i, so options in another order would silently swap answers.
_TEMPLATE = """\
{%- set names = question.options | map('trim', '[] ' ~ MARKERS) | map('upper') | map('replace', ' ', '_') | list -%}
{%- if question.type != 'choice' or names != LABELS -%}
{{- raise_exception('Ask a choice question with these options, in this order: ' ~ LABELS | join(', ')) -}}
{%- elif state is not string -%}
{{- raise_exception('The state must be a string.') -}}
{%- elif INSTRUCTION and not READS_INSTRUCTIONS and question.instructions
    and question.instructions | string | lower | trim(' .?!:') != INSTRUCTION | lower | trim(' .?!:') -%}
{{- raise_exception('This model answers one question. Leave the instructions out, or ask: ' ~ INSTRUCTION) -}}
{%- endif -%}
{%- set instruction = ((READS_INSTRUCTIONS and question.instructions) or INSTRUCTION) | trim -%}
{{- PREFIX -}}{{- instruction ~ '\\n' if instruction else '' -}}<|split|>{{- state | trim -}}{{- SUFFIX -}}<|mark|>"""


@torch.no_grad()
def write_transformers(checkpoint: Checkpoint, model: DecisionModel, directory: Path) -> None:
    """Save the merged `model` of `checkpoint`, which has a token head and one question, in `directory`."""
    assert isinstance(model.head, TokenHead)
    prompt_format = checkpoint.prompt_format
    ((question_name, question),) = checkpoint.protocol.questions.items()
    lm_head = model.lm.get_output_embeddings()
    lm_head.weight = torch.nn.Parameter(lm_head.weight.clone())
    model.lm.config.tie_word_embeddings = False
    model.config.tie_word_embeddings = False
    label_ids = [prompt_format.labels[label] for label in question.labels]
    lm_head.weight[label_ids] = model.head.compute_matrix() * getattr(model.config, "logits_scaling", 1)
    if getattr(model.config, "final_logit_softcapping", None):
        model.config.final_logit_softcapping = None
    model.lm.save_pretrained(directory)

    backend = load_sanitizing_tokenizer(checkpoint)
    eos_token = str(backend.id_to_token(prompt_format.eos))
    control_tokens = [backend.id_to_token(token_id) for token_id in sorted(checkpoint.create_renderer().control_ids)]
    tokenizer = TokenizersBackend(tokenizer_object=backend, eos_token=eos_token, chat_control_tokens=control_tokens)
    tokenizer.save_pretrained(directory)

    variables = {
        "LABELS": [label[1:-1] for label in question.labels],
        "MARKERS": get_control_token_markers(),
        "INSTRUCTION": prompt_format.instruction,
        "READS_INSTRUCTIONS": checkpoint.inputs.instruction_count > 1,
        "PREFIX": backend.decode(prompt_format.prefix_ids, skip_special_tokens=False),
        "SUFFIX": eos_token + DECISION_TOKEN,
    }
    assignments = "".join(
        f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for name, value in variables.items()
    )
    (temperature,) = checkpoint.calibration.temperatures.get(question_name, [1.0])
    config = DecisionConfig(
        labels={"choice": question.labels}, temperature={"choice": temperature}, chat_template=assignments + _TEMPLATE
    )
    config.save_pretrained(directory)


def compute_pipeline_probabilities(directory: Path, rows: Sequence[Row], labels: list[str]) -> np.ndarray:
    """Return the probabilities [rows, labels] that the decision pipeline gives with the export in `directory`."""
    decide: Any = pipeline("decision", model=str(directory), device="cpu")
    probabilities = []
    for row in rows:
        question = {"type": "choice", "criteria": dict.fromkeys(labels), "instructions": row.instruction}
        answer = decide({"state": row.input, "questions": {"question": question}})["question"]
        probabilities.append([answer["probabilities"][label] for label in labels])
    return np.array(probabilities)
