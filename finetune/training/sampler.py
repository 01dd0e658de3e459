"""The rows of an epoch: their order, and the noise that is added to them."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from torch.utils.data import Dataset, Sampler

from finetune.model.packing import Example
from finetune.text.tokenization import TokenIds


class TokenDropoutDataset(Dataset[Example]):
    """Rows by epoch and index, with a share of their input tokens left out, so that no one word is relied on."""

    def __init__(self, examples: Sequence[Example], token_dropout: float) -> None:
        self.examples, self._dropout = examples, token_dropout

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, key: tuple[int, int]) -> Example:
        example = self.examples[key[1]]
        if not self._dropout or not example.prompt.input_ids:
            return example
        rng = random.Random(hash(key))  # by row and not by process, so that resuming and torchrun change nothing
        *input_ids, last_id = example.prompt.input_ids  # on a decoder, the last is EOS
        kept = [token for token in input_ids if rng.random() >= self._dropout] or input_ids
        return replace(example, prompt=replace(example.prompt, input_ids=(*kept, last_id)))


class SharedPrefixSampler(Sampler[tuple[int, int]]):
    """Shuffles runs of rows with the same instruction, so that a batch reads few instructions yet is not all one."""

    def __init__(self, examples: Sequence[Example], rows_per_step: int, seed: int) -> None:
        self._by_instruction: defaultdict[TokenIds, list[int]] = defaultdict(list)
        for index, example in enumerate(examples):
            self._by_instruction[example.prompt.instruction].append(index)
        self._examples, self._rows_per_step, self._seed, self._epoch = examples, rows_per_step, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        # Every step is full, so that the result is the same however its rows are divided among devices.
        return len(self._examples) + -len(self._examples) % self._rows_per_step

    def __iter__(self) -> Iterator[tuple[int, int]]:
        rng = random.Random(f"{self._seed} {self._epoch}")
        runs = []
        for instruction, rows in self._by_instruction.items():
            body = sum(len(self._examples[row].prompt.input_ids) for row in rows) / len(rows)
            size = max(1, min(max(4, round(len(instruction) / max(body, 1))), self._rows_per_step // 2))
            shuffled = rng.sample(rows, len(rows))
            runs += [shuffled[start : start + size] for start in range(0, len(rows), size)]
        rng.shuffle(runs)
        return islice(cycle((self._epoch, row) for run in runs for row in run), len(self))
