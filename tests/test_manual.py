"""The manual names only pages, headings and flags that exist."""

import re
from contextlib import suppress
from dataclasses import fields

import pytest
from transformers import TrainingArguments

from finetune.cli.main import COMMANDS, main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAG = r"--[a-z_]+\b(?![-*])"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_point_to_existing_pages_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_documented_flags_exist(capsys):
    parts = [["embed", part] for part in ("train", "evaluate", "index", "search", "export")]
    for words in [*([name] for name in COMMANDS), *parts]:
        with suppress(SystemExit):
            main([*words, "--help"])
    known = {*re.findall(FLAG, capsys.readouterr().out), *(f"--{field.name}" for field in fields(TrainingArguments))}
    named = {flag for page in PAGES if page.name != "benchmarks.md" for flag in re.findall(FLAG, page.read_text())}
    assert named - known == {"--flag", "--nproc_per_node"}  # a placeholder, and torchrun's
