"""The slot methods. They fill slots the same way, and differ in which one they fill next."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from random import Random

from slotwise.errors import InputError, require_at_least, require_choice, require_probability
from slotwise.inference.canvas import Canvas
from slotwise.inference.mcts import Option, TerminalValue, TreeSearch, most_visited
from slotwise.inference.method import Method, Result
from slotwise.inference.scheduler import Program
from slotwise.inference.slots import Block, State
from slotwise.settings import setting

# With this many simulations for each order of the slots, the search reaches nearly every state. Evaluating
# them up front then takes as many passes as one order does, and changes no choice.
_VISITS_PER_ORDER = 4


@dataclass(frozen=True, kw_only=True)
class SlotMethod(Method):
    slot_size: int = setting(4, "tokens in a slot")
    slots_per_block: int = setting(4, "slots whose order is chosen together; blocks go from left to right")
    token_threshold: float | None = setting(
        None,
        "an approximation: one pass also fills a slot's following tokens while they are this probable",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "slot_size", "slots_per_block")
        require_probability(self, "token_threshold")

    @abstractmethod
    def choose(self, block: Block, state: State, rng: Random) -> Program[Option]: ...

    def fill(self, canvas: Canvas, rng: Random) -> Program[Result]:
        order = []
        for places in canvas.blocks(self.slot_size * self.slots_per_block):
            yield from canvas.begin_block()
            block = Block(canvas, places, self.slot_size, self.token_threshold)
            state: State = ()
            while block.open_slots(state):
                slot, _, state = yield from self.choose(block, state, rng)
                order.append(slot)
            if canvas.end_block(block.written(state)):
                return Result(None, canvas.answer, finished=True, slot_order=order)
        return Result(None, canvas.answer, finished=False, slot_order=order)


@dataclass(frozen=True, kw_only=True)
class Sequential(SlotMethod):
    """Fill the leftmost open slot."""

    name = "sequential"

    def choose(self, block: Block, state: State, rng: Random) -> Program[Option]:
        (option,) = yield from block.evaluate(state, block.open_slots(state)[:1])
        return option


@dataclass(frozen=True, kw_only=True)
class Confidence(SlotMethod):
    """Fill the slot that the model is surest of."""

    name = "confidence"

    def choose(self, block: Block, state: State, rng: Random) -> Program[Option]:
        options = yield from block.options(state)
        return max(options, key=lambda option: option.reward)


@dataclass(frozen=True, kw_only=True)
class MCTS(SlotMethod):
    """Fill the slot after which the model is surest of the rest, as found by tree search."""

    name = "mcts"

    simulations: int = setting(256, "per decision")
    exploration: float = setting(
        50.0, "PUCT's c; the higher it is, the closer visits follow the confidence prior"
    )
    rollout_temperature: float = setting(0.5, "the paper's tau")
    reward_weight: float = setting(0.3, "the paper's lambda: the share of a leaf's own reward in its value")
    terminal_value: TerminalValue = setting(
        "zero", "a terminal leaf's rollout: the paper's zero, or its own reward"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "simulations")
        require_at_least(0, self, "exploration")
        require_probability(self, "reward_weight")
        require_choice(self, "terminal_value", TerminalValue)
        if not self.rollout_temperature > 0:
            raise InputError(f"rollout_temperature must be above 0, not {self.rollout_temperature}")

    def choose(self, block: Block, state: State, rng: Random) -> Program[Option]:
        options = yield from block.options(state)
        if len(options) == 1:
            return options[0]
        if _VISITS_PER_ORDER * math.factorial(len(block.open_slots(state))) <= self.simulations:
            yield from block.evaluate_all_from(state)
        tree = TreeSearch(
            block.options,
            rng,
            self.exploration,
            self.rollout_temperature,
            self.reward_weight,
            self.terminal_value,
        )
        return most_visited((yield from tree.search(state, self.simulations)))
