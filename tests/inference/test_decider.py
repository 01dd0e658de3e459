import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from finetune import Decider, InputError
from finetune.inference.engines.base import PRECISION_CONFIGS
from finetune.inference.loading import select_precision
from finetune.inference.runtime.prefix_cache import PrefixCache
from finetune.stats.quantization_margin import QuantizationMargin
from finetune.stats.thresholds import Calibration, DecisionPolicy, Guarantee
from tests.support import make_mixed_requests, make_rows, stack_probabilities


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("bits", "tolerance"), [("none", 1e-4), (8, 0.03), (4, 0.03)])
def test_results_depend_on_neither_other_sequences_nor_the_cache(converged_checkpoint, bits, tolerance, seed):
    requests, rng = make_mixed_requests(24, seed), random.Random(seed)
    alone = Decider.from_pretrained(converged_checkpoint.folder, quantize_bits=bits, cache_mb=0)
    expected = [alone.decide(request) for request in requests]
    for cache_mb in (0.2, 64):  # two blocks, and all of them
        decider = Decider.from_pretrained(converged_checkpoint.folder, quantize_bits=bits, cache_mb=cache_mb)
        for _ in range(6):
            rows = rng.choices(range(24), k=rng.randint(1, 30))
            actual = decider.decide_batch([requests[row] for row in rows])
            np.testing.assert_allclose(stack_probabilities(actual), stack_probabilities(expected)[rows], atol=tolerance)
            assert [decision.label for decision in actual] == [expected[row].label for row in rows]
            assert decider.engine.prefix_cache.bytes <= cache_mb * 2**20
            if rng.random() < 0.3:
                decider.clear_cache()


def test_prefix_cache_hits_on_a_shared_instruction_or_input_prefix(converged_checkpoint):
    decider, document = Decider.from_pretrained(converged_checkpoint.folder), " the order" * 200
    for request in (
        lambda question: {"instruction": document, "input": question},
        lambda question: document + question,
    ):
        decider.decide(request(" yes"))
        hits = decider.engine.prefix_cache.hits
        decider.decide(request(" never"))
        assert decider.engine.prefix_cache.hits - hits == 4


def test_prefix_cache_evicts_the_least_recently_used_block():
    cache, block = PrefixCache(2), SimpleNamespace(bytes=1, hidden=[0])
    for key in "abac":
        cache.insert_blocks({key: block})
    assert [key in cache for key in "abc"] == [True, False, True]


def test_concurrent_calls_match_a_batch(converged_checkpoint):
    decider, requests = Decider.from_pretrained(converged_checkpoint.folder, cache_mb=0.5), make_mixed_requests(32)
    expected = decider.decide_batch(requests, reply=True, max_new_tokens=8)
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(lambda request: decider.decide(request, reply=True, max_new_tokens=8), requests))
    np.testing.assert_allclose(stack_probabilities(actual), stack_probabilities(expected), atol=1e-4)
    assert [decision.reply for decision in actual] == [decision.reply for decision in expected]


@pytest.mark.parametrize("limit", [1, 2])
def test_max_new_tokens_truncates_every_reply_of_a_batch(converged_checkpoint, limit):
    decider = Decider.from_pretrained(converged_checkpoint.folder)
    decisions = decider.decide_batch(["never stop"] * 3, reply=True, max_new_tokens=limit)
    assert [decision.reply for decision in decisions] == [" ".join(["I", "refuse"][:limit])] * 3


def test_replies_decode_as_a_batch_and_only_on_demand(converged_checkpoint, monkeypatch):
    decider, requests, steps = (
        Decider.from_pretrained(converged_checkpoint.folder),
        [*make_rows(70), *make_mixed_requests(40)],
        [],
    )
    expected = [decider.decide(request, reply=True, max_new_tokens=9).reply for request in requests]
    compute_original_logits = decider.engine.compute_next_token_logits
    monkeypatch.setattr(
        decider.engine,
        "compute_next_token_logits",
        lambda d, path: steps.append(len(d)) or compute_original_logits(d, path),
    )
    (_, unread), (_, begun) = decider.decide_stream("never stop"), decider.decide_stream("never stop")
    assert not steps and (first := next(begun)) and steps == [1]
    assert [actual.reply for actual in decider.decide_batch(requests, reply=True, max_new_tokens=9)] == expected
    assert len(steps) < sum(steps) / 5 and max(steps) <= 33
    assert first + "".join(begun) == "".join(unread) == "I refuse that"


@pytest.mark.parametrize("prefill_only", [True, False])
def test_low_margin_rows_are_recomputed_and_marked(converged_checkpoint, prefill_only):
    requests = [
        f"{row['input']} {other['input']}" for row, other in zip(make_rows(150, 1), make_rows(151, 2)[1:], strict=True)
    ]
    exact = Decider.from_pretrained(converged_checkpoint.folder, quantize_bits="none").decide_batch(requests)
    actual = Decider.from_pretrained(
        converged_checkpoint.folder, quantize_bits=4, quantize_prefill_only=prefill_only
    ).decide_batch(requests)
    rerun = np.array([decision.rerun for decision in actual])
    assert 0 < rerun.sum() < 150 and not any(decision.rerun for decision in exact)
    np.testing.assert_allclose(stack_probabilities(actual)[rerun], stack_probabilities(exact)[rerun], atol=1e-4)


def test_select_precision_returns_the_fastest_config_that_passed(converged_checkpoint):
    engine = SimpleNamespace(
        costs={"bf16": 0.55, "int8-prefill": 0.35}, precision_configs=list(PRECISION_CONFIGS.values())
    )
    fine = QuantizationMargin(0.1, 400, 0.02, 1.0, 0.99, 0.02)

    def select_name(int8, bf16=fine):
        return select_precision(
            replace(converged_checkpoint, margins={"int8-prefill": int8, "bf16": bf16}), engine, "auto", True
        )[0].name

    assert select_name(fine) == "int8-prefill"
    assert select_name(replace(fine, agreement=0.99)) == select_name(replace(fine, rerun_work=0.4)) == "bf16"
    assert select_name(replace(fine, row_count=99), replace(fine, row_count=99)) == "full"


def test_select_precision_quantizes_the_decision_token_by_default_and_never_the_reply(converged_checkpoint):
    engine = SimpleNamespace(
        costs={"int8-prefill": 0.35, "int8": 0.3}, precision_configs=list(PRECISION_CONFIGS.values())
    )
    checkpoint = replace(
        converged_checkpoint, margins=dict.fromkeys(engine.costs, QuantizationMargin(0.1, 400, 0.02, 1.0, 0.99, 0.02))
    )
    asked = ("auto", None), ("auto", True), ("auto", False), (8, None)
    paths = [select_precision(checkpoint, engine, *options)[0] for options in asked]
    assert [(path.decision, path.reply) for path in paths] == [
        ("int8", "float"), ("float", "float"), ("int8", "int8"), ("float", "float")
    ]  # fmt: skip
    loaded = Decider.from_pretrained(converged_checkpoint.folder, quantize_bits=8, quantize_prefill_only=False)
    expected = loaded.decide("never stop", reply=True)
    assert (
        Decider(converged_checkpoint, loaded.renderer, loaded.engine, paths[0], loaded.margin).decide(
            "never stop", reply=True
        )
        == expected
    )


def test_a_reply_streams_and_follows_the_label_that_is_returned(converged_checkpoint):
    decider = Decider.from_pretrained(converged_checkpoint.folder)
    decision, deltas = decider.decide_stream("never stop")
    assert decision.matches("REJECT") and next(deltas) + "".join(deltas) == "I refuse that"
    calibration = Calibration(guarantees=[Guarantee("decision", "[CONFIRM]", "min_precision", 0.9)])
    decider.policy = DecisionPolicy(decider.protocol, calibration)
    overridden = decider.decide("yes sure", reply=True)
    assert (overridden.predicted, overridden.label) == ("[CONFIRM]", "[QUERY_MORE]")
    assert overridden.reply == decider.reply("yes sure", "query more") != ""


def test_invalid_requests_raise_input_error(converged_checkpoint):
    decider = Decider.from_pretrained(converged_checkpoint.folder)
    assert decider.decide_batch([]) == []
    for requests, message in (
        (["a", " "], "request 2: there is no text"),
        ([None], "request 1"),
        ("text", "a list"),
        (["z" * 2000], "too long"),
    ):
        with pytest.raises(InputError, match=message):
            decider.decide_batch(requests)
    assert Decider.from_pretrained(converged_checkpoint.folder, truncate=True).decide("z" * 2000).truncated
