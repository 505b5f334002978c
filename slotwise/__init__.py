"""Fine-tune masked diffusion language models to reason, and run them with search."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slotwise.errors import InputError

if TYPE_CHECKING:
    from slotwise.inference.autoregressive import Autoregressive
    from slotwise.inference.denoise import Denoise
    from slotwise.inference.evaluators.diagnostics import OracleEvaluator, RandomEvaluator
    from slotwise.inference.evaluators.server import ServerEvaluator
    from slotwise.inference.generation import generate
    from slotwise.inference.infill import Infill
    from slotwise.inference.method import Result
    from slotwise.inference.planning import MCTS, Confidence, Prior, RandomOrder, Sequential
    from slotwise.inference.think import Think
    from slotwise.models.loading import load
    from slotwise.models.model import Model

__all__ = [
    "MCTS",
    "Autoregressive",
    "Confidence",
    "Denoise",
    "Infill",
    "InputError",
    "Model",
    "OracleEvaluator",
    "Prior",
    "RandomEvaluator",
    "RandomOrder",
    "Result",
    "Sequential",
    "ServerEvaluator",
    "Think",
    "generate",
    "load",
]
_NAMES_BY_MODULE = {
    "inference.autoregressive": ["Autoregressive"],
    "inference.denoise": ["Denoise"],
    "inference.evaluators.diagnostics": ["OracleEvaluator", "RandomEvaluator"],
    "inference.evaluators.server": ["ServerEvaluator"],
    "inference.generation": ["generate"],
    "inference.infill": ["Infill"],
    "inference.method": ["Result"],
    "inference.planning": ["MCTS", "Confidence", "Prior", "RandomOrder", "Sequential"],
    "inference.think": ["Think"],
    "models.loading": ["load"],
    "models.model": ["Model"],
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `slotwise --help`, the builders and the report should not pay.
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"slotwise.{module}"), name)
    raise AttributeError(f"module 'slotwise' has no attribute {name!r}")
