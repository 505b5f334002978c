"""Decoders and searches."""

from slotwise.inference.autoregressive import Autoregressive
from slotwise.inference.denoise import Denoise
from slotwise.inference.evaluators.diagnostics import OracleEvaluator, RandomEvaluator
from slotwise.inference.evaluators.server import ServerEvaluator
from slotwise.inference.generation import generate
from slotwise.inference.infill import Infill
from slotwise.inference.method import Method, Result
from slotwise.inference.planning import MCTS, Confidence, Prior, RandomOrder, Sequential
from slotwise.inference.think import Think

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (Denoise, Infill, Autoregressive, Sequential, RandomOrder, Confidence, Prior, MCTS, Think)
}

__all__ = [
    "MCTS",
    "METHODS",
    "Autoregressive",
    "Confidence",
    "Denoise",
    "Infill",
    "Method",
    "OracleEvaluator",
    "Prior",
    "RandomEvaluator",
    "RandomOrder",
    "Result",
    "Sequential",
    "ServerEvaluator",
    "Think",
    "generate",
]
