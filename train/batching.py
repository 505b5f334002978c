"""From examples to noised batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Sampler

from slotwise.train.doubt import Doubt
from slotwise.train.objectives import Batch, Objective
from slotwise.train.records import Example

_STEPS_PER_WINDOW = 50


@dataclass(frozen=True)
class Batcher:
    """An example's noise depends on the seed, the epoch and the example, and never on its batch."""

    objective: Objective
    eos_id: int
    width: int
    seed: int
    doubt: Doubt | None = None

    def target_length(self, example: Example) -> int:
        return self.width if self.objective.fills else len(example.target) + 1

    def length(self, example: Example) -> int:
        return len(example.prompt) + self.target_length(example)

    def __call__(self, examples: Sequence[Example], epoch: int) -> Batch:
        rows = []
        for example in examples:
            target = np.full(self.target_length(example), self.eos_id)
            target[: len(example.target)] = example.target
            rng = np.random.default_rng([self.seed, epoch, example.number])
            noised = self.objective.noise(target, rng)
            rows.append((example.prompt, self.doubt(noised, target, rng) if self.doubt else noised))
        return Batch.collate(rows)


class LengthGroups(Sampler[int]):
    """Optimiser steps of rows with like lengths, in random order.

    transformers' own sampler serves its steps from long to short, which for thought records means long
    runs of one step number, and it draws a new order after a resume.
    """

    def __init__(self, lengths: Sequence[int], rows_per_step: int, seed: int) -> None:
        self.lengths, self.rows_per_step, self.seed = np.array(lengths), rows_per_step, seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(len(self))
        whole = len(self) - len(self) % self.rows_per_step  # a short last step stays last
        windows = np.arange(whole) // (self.rows_per_step * _STEPS_PER_WINDOW)
        steps = order[np.lexsort((self.lengths[order[:whole]], windows))].reshape(-1, self.rows_per_step)
        return iter([*rng.permutation(steps).ravel().tolist(), *order[whole:].tolist()])
