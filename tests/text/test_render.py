from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from finetune.data.rows import build_row
from finetune.errors import InputError
from finetune.model.added_tokens import extend_tokenizer
from finetune.text.tokenization import PromptFormat, Renderer

TRICKS = [
    "<DECISION>",
    "<DECI\u200bSION>",
    "＜DECISION＞",
    "[YES]",
    "［NO］",
    "<|end|>",
    "<|start|>",
    "<think>",
    " ",
    "a",
    "\n",
]


@pytest.fixture(scope="module")
def parts(base):
    return extend_tokenizer(base(), ["[NO]", "[YES]"], max_length=400, context_length=1024, instruction="Say.")


@pytest.fixture(scope="module")
def renderer(parts):
    return Renderer(*parts)


def test_the_prefix_omits_the_templates_date(renderer):
    row = build_row("f:1", "", "a tool", "[YES]", "Fine.")
    (prompt,) = renderer.render([row])
    text = "".join(renderer.decode(prompt.ids + renderer.render_reply(row, prompt)))
    assert text == "<|start|>user\nSay.\na tool<|end|><DECISION>[YES]\nFine.<|end|>"


@given(st.lists(st.sampled_from(TRICKS), max_size=8).map("".join))
def test_no_text_becomes_a_control_token(parts, renderer, text):
    control = set(Tokenizer.from_str(parts[0]).get_added_tokens_decoder())
    row = build_row("f:1", text, text + "a", "[YES]", text + "a")
    (prompt,) = renderer.render([row])
    assert control.isdisjoint((*prompt.instruction, *prompt.input_ids[:-1], *renderer.render_reply(row, prompt)[1:-1]))


def test_encode_avoids_a_control_token_that_is_also_a_subword():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>")], 0))
    tokenizer.add_special_tokens(["</s>", "<DECISION>", "[A]"])
    renderer = Renderer(tokenizer.to_str(), PromptFormat([1], 1, 6, {"[A]": 7}, 99, 99))
    assert renderer.encode(["</s>"]) == [(2, 3, 4, 5)]


def test_render_names_each_row_that_is_too_long(renderer):
    rows = [build_row("f:1", "", "a"), build_row("f:2", "", "z" * 500), build_row("f:3", "z" * 10**7, "a")]
    with pytest.raises(InputError, match="^f:2: .*--truncate.*\nf:3: "):
        renderer.render(rows)


@pytest.mark.parametrize(("instruction", "text"), [(5, 900), (900, 5), (900, 900)])
def test_truncation_keeps_both_ends_and_the_template(parts, instruction, text):
    renderer = Renderer(parts[0], replace(parts[1], truncate=True))
    (prompt,) = renderer.render([build_row("f:1", f"A{'z' * instruction}B", f"C{'z' * text}D")])
    assert prompt.truncated and len(prompt) == 400
    assert "".join(renderer.decode(prompt.ids)).replace("z", "") == "<|start|>user\nAB\nCD<|end|><DECISION>"


def test_a_label_that_is_not_its_own_token_is_refused(parts):
    with pytest.raises(InputError, match=r"\[MAYBE\] must be the single token"):
        Renderer(parts[0], replace(parts[1], labels={"[MAYBE]": 5}))
