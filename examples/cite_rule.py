"""Find the rule for a question, then decide on the question under that rule.

python examples/cite_rule.py [BASE_MODEL]
"""

import json
import sys
import tempfile
from itertools import product
from pathlib import Path

from finetune import Decider, Embedder, Index, TrainConfig, train

RULES = {
    "R-1": ("Goods may be returned for a refund if you have the receipt.", "return these shoes", "receipt"),
    "R-2": ("You may park in the courtyard if you have a resident's permit.", "park my car here", "permit"),
    "R-3": ("Anglers may fish in the lake if they hold a licence.", "go fishing", "licence"),
    "R-4": ("Books may be borrowed by anyone with a library card.", "borrow a novel", "card"),
}
SITUATIONS = {
    "CONFIRM": ["I have the {}.", "My {} is right here.", "I got a {} last week."],
    "REJECT": ["I have no {}.", "I lost the {}.", "I never got a {}."],
    "QUERY_MORE": ["", "I am in a hurry.", "It is my first time."],
}


def train_decider(directory):
    with (directory / "rows.jsonl").open("w") as file:
        for (rule, request, requirement), label, prefix in product(RULES.values(), SITUATIONS, ["May I", "Could I"]):
            for situation in SITUATIONS[label]:
                row = {
                    "instruction": rule,
                    "input": f"{prefix} {request}? {situation.format(requirement)}",
                    "output": label,
                }
                print(json.dumps(row), file=file)
    model_option = {"model_name_or_path": sys.argv[1]} if sys.argv[1:] else {}
    paths = {"dataset_path": str(directory / "rows.jsonl"), "output_dir": str(directory / "model")}
    return train(TrainConfig(**paths, **model_option, protocol="confirm", method="head")).folder


embedder = Embedder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
index = Index.build(embedder, {name: rule for name, (rule, _, _) in RULES.items()})
with tempfile.TemporaryDirectory() as directory:
    decider = Decider.from_pretrained(train_decider(Path(directory)))
    for question in [
        "Can I get my money back for this coat? I lost the receipt.",
        "Can I catch trout? I have a licence.",
    ]:
        (rule,) = index.search(question, k=1)
        print(f"{question}\n  {decider.decide(question, instruction=rule.text).label} under {rule.id}: {rule.text}")
