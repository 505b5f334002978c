"""The search alone, on environments that are tables."""

import dataclasses
from random import Random
from statistics import fmean

import pytest

from slotwise.inference.mcts import Option, TreeSearch, most_visited


def search(reward, slots, exploration=1.4, seed=0):
    """A state is the order of the filled slots."""

    def options(state):
        yield from ()
        return [Option(slot, reward(state, slot), (*state, slot)) for slot in slots if slot not in state]

    return TreeSearch(options, Random(seed), exploration, rollout_temperature=0.5, reward_weight=0.3)


def finish(program):
    with pytest.raises(StopIteration) as stop:
        next(program)
    return stop.value.value


def test_rollout_of_the_papers_appendix_b():
    table, firsts = {2: 0.45, 3: 0.82, 4: 0.63}, []

    def reward(state, slot):
        if len(state) == 1 and slot == min(table.keys() - state):
            firsts.append(state[0])
        return table[slot]

    tree = search(reward, table)
    for _ in range(4000):
        assert fmean(finish(tree.rollout(()))) == pytest.approx(0.633, abs=1e-3)
    assert [firsts.count(slot) / 4000 for slot in table] == pytest.approx([0.221, 0.463, 0.316], abs=0.02)


def test_first_two_simulations_of_the_papers_appendix_f():
    tree = search(lambda state, slot: [0.35, 0.78, 0.52, 0.41][slot], range(4))

    root = finish(tree.search((), simulations=1))
    priors = {child.option.slot: child.prior for child in root.children}
    assert priors == pytest.approx({0: 0.170, 1: 0.379, 2: 0.252, 3: 0.199}, abs=1e-3)
    assert [(c.option.slot, c.value) for c in root.children if c.visits] == [
        (1, pytest.approx(0.533, abs=1e-3))
    ]

    (child,) = [child for child in finish(tree.search((), simulations=2)).children if child.visits]
    assert (child.option.slot, child.visits) == (1, 2)
    assert [(c.option.slot, c.value) for c in child.children if c.visits] == [
        (2, pytest.approx(0.422, abs=1e-3))
    ]


def test_looking_ahead_overrules_a_tempting_first_slot():
    def reward(state, slot):
        if not state:
            return 0.9 if slot == 0 else 0.6 - slot / 100
        return 0.95 if state[0] == 2 else 0.2

    assert most_visited(finish(search(reward, range(5)).search((), simulations=64))).slot == 2
    assert (
        most_visited(finish(search(reward, range(5), exploration=1000).search((), simulations=64))).slot == 0
    )


@pytest.mark.parametrize(("terminal_value", "value"), [("zero", 0.3 * 0.8), ("reward", 0.8)])
def test_value_of_a_terminal_leaf(terminal_value, value):
    tree = dataclasses.replace(search(lambda state, slot: 0.8, [0]), terminal_value=terminal_value)
    (leaf,) = finish(tree.search((), simulations=3)).children
    assert (leaf.visits, leaf.value) == (3, pytest.approx(value))


def test_ties_go_to_the_earlier_slot():
    assert (
        most_visited(finish(search(lambda state, slot: 0.5, range(3), 1000).search((), simulations=3))).slot
        == 0
    )
