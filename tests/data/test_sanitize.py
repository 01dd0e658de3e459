import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.errors import InputError
from finetune.schema.labels import normalize_label
from finetune.utils.sanitize import sanitize_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("你好，世界！（好）？", "你好,世界!(好)?"),
        ("\ufeffa\u200bb\u2060c ", "abc"),
        ("a\r\nb", "a\nb"),
        ("cafe\u0301", "café"),
        ("a\ud83d", "a\ufffd"),
    ],
)
def test_sanitize_text_normalizes_punctuation_and_invisible_characters(text, expected):
    assert sanitize_text(text) == expected


@pytest.mark.parametrize("text", ["10⁹ m²", "１２３", "می\u200cخواهم", "👩\u200d👧", "½ ①", "好。"])
def test_sanitize_text_keeps_meaningful_characters(text):
    assert sanitize_text(text) == text


@given(st.text() | st.text("＜\u200b\u0338 e\u0301\r\n\u3000"))
def test_sanitize_text_is_idempotent(text):
    assert sanitize_text(sanitize_text(text)) == sanitize_text(text)


@pytest.mark.parametrize(
    "name", ["[REFER_TO_DOCTOR] ", "refer ｔｏ doctor", "[ Refer_To_Doctor ]", "［REFER_TO_DOCTOR］"]
)
def test_normalize_label_unifies_spellings(name):
    assert normalize_label(name) == "[REFER_TO_DOCTOR]"


@pytest.mark.parametrize("name", ["", "[ ]", "a\x1b[2J", "x" * 201])
def test_normalize_label_rejects_invalid_names(name):
    with pytest.raises(InputError):
        normalize_label(name)


def test_sanitize_text_keeps_a_long_run_of_combining_marks():
    text = sanitize_text("e\u0301 x" + "\u0301\u0316" * 100_000 + " e\u0301")
    assert text.startswith("é x") and text.endswith(" é") and len(text) == 200_005
