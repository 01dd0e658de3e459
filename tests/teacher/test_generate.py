"""`finetune generate`."""

from collections import Counter
from itertools import count

from finetune.data.columns import Columns
from finetune.data.validation import load_labelled_rows
from tests.teacher.provider import read_jsonl, run_provider


def test_rows_are_distinct_marked_and_resumable(cli, tmp_path, protocol_path, protocol):
    path = tmp_path / "generated.jsonl"
    numbers = count()

    def respond(_):
        number = next(numbers)
        return {"examples": ["Wants money back", f"example {number}", f" EXAMPLE  {number}.", ""]}

    with run_provider(respond) as provider:
        flags = "--protocol", protocol_path, "--teacher", provider.url, "--output_file", path
        assert cli("generate", *flags, "--rows_per_label", 2)[0] == 0
        assert cli("generate", *flags, "--rows_per_label", 3)[0] == 0
    assert len(provider.bodies) == 33
    prompts = " ".join(body["messages"][-1]["content"] for body in provider.bodies)
    assert "negation" in prompts and "near misses" in prompts
    rows = load_labelled_rows(str(path), Columns(), protocol).get_valid_rows()
    assert len({row.input for row in rows}) == 33
    assert not any(row.can_certify for row in rows)
    assert sum(row.out_of_scope for row in rows) == 3
    counts = Counter((name, *target) for row in rows for name, target in row.targets.items())
    assert counts == {(name, label): 3 for name, question in protocol.questions.items() for label in question.labels}


def test_repetitive_teacher_ends_with_an_error_for_each_short_label(cli, tmp_path):
    path = tmp_path / "generated.jsonl"
    with run_provider(lambda _: {"examples": ["always the same"]}) as provider:
        status, _, errors = cli("generate", "--protocol", "confirm", "--teacher", provider.url, "--output_file", path)
    assert (status, errors.count("repeats its examples")) == (1, 4)
    assert len(read_jsonl(path)) == 1
