"""Decoders and searches."""

from slotwise.inference.denoise import Denoise
from slotwise.inference.generation import generate
from slotwise.inference.method import Method, Result
from slotwise.inference.planning import MCTS, Confidence, Sequential
from slotwise.inference.think import Think

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Denoise, Sequential, Confidence, MCTS, Think)
}

__all__ = ["MCTS", "METHODS", "Confidence", "Denoise", "Method", "Result", "Sequential", "Think", "generate"]
