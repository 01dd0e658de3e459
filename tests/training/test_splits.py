from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from finetune.data.groups import assign_group_ids, has_many_instructions
from finetune.data.rows import build_row
from finetune.training.splits import make_splits


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 40)), min_size=2, max_size=200), st.sampled_from([0, 0.25]))
def test_splits_lose_no_row_split_no_group_and_train_on_every_label(rows, share):
    labels, groups = zip(*rows, strict=True)
    parts = list(vars(make_splits(labels, groups, None, share, 0)).values())
    assert sorted(sum(parts, [])) == list(range(len(rows)))
    assert sum(len({groups[row] for row in part}) for part in parts) == len(set(groups))
    assert {labels[row] for row in parts[0]} == set(labels)


def test_sorted_rows_are_stratified():
    for labels, expected in (([0] * 10 + [1] * 10 + [2] * 10, [2, 2, 2]), ([0] * 400 + [1] * 100 + [2], [80, 20, 0])):
        counts = Counter(labels[row] for row in make_splits(labels, range(len(labels)), None, 0, 0).held_out)
        assert [counts[label] for label in range(3)] == expected


def test_groups_come_from_the_column_then_many_instructions_and_duplicates_join_them():
    rows = [build_row("", f"rule {n // 2}", f"text {n}") for n in range(20)]
    assert has_many_instructions(rows) and not has_many_instructions(rows[:8])
    assert assign_group_ids(rows[:4], True) == [0, 0, 1, 1]
    rows = [build_row("", "", text, group=group) for text, group in ("ax", "bx", "By", "cy", "dz")]
    assert assign_group_ids(rows, False) == [0, 0, 0, 0, 1]
