"""`denoise`: LLaDA's decoder. Predict every open place in a block, keep the best, and repeat."""

import math
from dataclasses import dataclass
from random import Random
from typing import Literal

from slotwise.errors import InputError, require_at_least, require_choice, require_probability
from slotwise.inference.canvas import Canvas
from slotwise.inference.method import Method, Result
from slotwise.inference.queries import Prediction, Query
from slotwise.inference.scheduler import Program
from slotwise.models.model import Model
from slotwise.settings import setting

Order = Literal["confidence", "left_to_right", "random"]


@dataclass(frozen=True, kw_only=True)
class Denoise(Method):
    name = "denoise"

    steps: int | None = setting(None, "forward passes for the whole width; by default one per token")
    block_length: int = setting(32, "blocks of this many tokens are filled from left to right")
    slot_size: int = setting(4, "under slots attention, a begun slot of this many tokens is finished first")
    temperature: float = setting(0.0, "0 takes the most probable token")
    order: Order = setting("confidence", "which of a pass's predictions are kept first")
    threshold: float | None = setting(None, "also keep every prediction at least this probable")
    eos_last: bool = setting(
        True, "under confidence order, keep stop tokens last, so that fill cannot end answers early"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "steps", "block_length", "slot_size")
        require_at_least(0, self, "temperature")
        require_probability(self, "threshold")
        require_choice(self, "order", Order)

    def check(self, model: Model, evaluator: Model | None) -> None:
        super().check(model, evaluator)
        if model.card.attention == "slots" and (self.steps or self.threshold is not None):
            raise InputError(
                f"under slots attention {self.name} writes one token a pass; drop steps and threshold"
            )

    def fill(self, canvas: Canvas, rng: Random) -> Program[Result]:
        model = canvas.model
        for block in canvas.blocks(self.block_length):
            yield from canvas.begin_block()
            written: dict[int, int] = {}
            open_places = list(block)
            steps_left = max(1, round((self.steps or canvas.width) * len(block) / canvas.width))
            while open_places and open_places[0] < canvas.end(written):
                places, row = canvas.frontier(written, open_places, self.slot_size)
                draws = [rng.random() for _ in places] if self.temperature else ()
                (prediction,) = yield [Query(model, row, self.temperature, draws)]
                quota = math.ceil(len(open_places) / steps_left)
                for index in self._keep(prediction, quota, model.stop_ids, rng):
                    written[places[index]] = prediction.tokens[index]
                open_places = [place for place in open_places if place not in written]
                steps_left -= 1
            if canvas.end_block(written):
                return Result(None, canvas.answer, finished=True)
        return Result(None, canvas.answer, finished=False)

    def _keep(self, prediction: Prediction, quota: int, stop_ids: frozenset[int], rng: Random) -> list[int]:
        """The indices, ascending, of the predictions to commit."""
        tokens, confidences, _ = prediction
        ranked = list(range(len(tokens)))
        if self.order == "random":
            rng.shuffle(ranked)
        elif self.order == "confidence":
            if self.eos_last:  # and of those the leftmost first, which ends the answer soonest
                confidences = [
                    -1 if token in stop_ids else p for token, p in zip(tokens, confidences, strict=True)
                ]
            ranked.sort(key=lambda index: -confidences[index])
        kept = ranked[:quota]
        if self.threshold is not None:
            kept += [index for index in ranked[quota:] if confidences[index] >= self.threshold]
        return sorted(kept)
