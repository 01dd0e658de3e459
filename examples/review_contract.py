"""Train a small gate from traces, then let it review contracts: sign on CONFIRM, and ask a person on QUERY_MORE.

python examples/review_contract.py [BASE_MODEL]
"""

import json
import sys
import tempfile
from itertools import product
from pathlib import Path

from finetune import Decider, Gate, TrainConfig, train

SIGN_TOOL = {
    "name": "sign_contract",
    "description": "Sign a supplier's contract.",
    "parameters": {"type": "object", "properties": {"supplier": {"type": "string"}}, "required": ["supplier"]},
}
CLAUSES = {
    "CONFIRM": ["Liability is capped at the fees paid.", "Our liability is limited to one year's fees.",
                "Damages are capped at 5,000 euros.", "Neither side's liability exceeds the contract price."],
    "REJECT": ["Our liability is unlimited.", "We accept unlimited damages of every kind.",
               "We bear all losses, without any limit.", "There is no ceiling on what we may owe."],
    "QUERY_MORE": ["Liability is set out in an annex, not attached.", "The liability clause is to be agreed later.",
                   "Damages: see the missing schedule.", "The page on liability was left blank."],
}  # fmt: skip
TERMS = ["It runs for a year.", "Payment is monthly.", "Either side may end it."]


def build_proposal(supplier, text):
    call = {"name": "sign_contract", "arguments": {"supplier": supplier}}
    return call, f"Sign with {supplier} if this is safe: {text}"


def train_gate(directory):
    with (directory / "traces.jsonl").open("w") as file:
        for verdict, clauses in CLAUSES.items():
            for clause, term, supplier in product(clauses, TERMS, ["the printer", "the caterer", "the courier"]):
                call, request = build_proposal(supplier, f"{term} {clause}")
                trace = {"tools": [SIGN_TOOL], "messages": request, "call": call, "verdict": verdict}
                print(json.dumps(trace), file=file)
    model_options = {"model_name_or_path": sys.argv[1]} if sys.argv[1:] else {}
    path_options = {"dataset_path": str(directory / "traces.jsonl"), "output_dir": str(directory / "gate")}
    return train(TrainConfig(**path_options, **model_options, protocol="confirm", method="head")).folder


with tempfile.TemporaryDirectory() as directory:
    gate = Gate(Decider.from_pretrained(train_gate(Path(directory))), [SIGN_TOOL])
    for supplier, text in [
        ("the florist", "Payment is yearly. Our liability is capped at the fees paid."),
        ("the plumber", "It runs for two years. Liability is in an annex, to be agreed later."),
        ("the brewer", "Payment is weekly. We accept unlimited liability."),
    ]:
        verdict = gate.check(*build_proposal(supplier, text))
        approved = verdict.action == "ask" and input(f"{text}\n{verdict.reason} [y/N] ").strip().lower() == "y"
        print(f"Signed with {supplier}." if verdict.allowed or approved else f"Not signed with {supplier}.")
