"""Fine-tune masked diffusion language models to reason, and run them with search."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slotwise.errors import InputError

if TYPE_CHECKING:
    from slotwise.inference import (
        MCTS,
        Autoregressive,
        Confidence,
        Denoise,
        Infill,
        OracleEvaluator,
        Prior,
        RandomEvaluator,
        RandomOrder,
        Result,
        Sequential,
        ServerEvaluator,
        Think,
        generate,
    )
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


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `slotwise --help` and the record builders should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'slotwise' has no attribute {name!r}")
    module = {"load": "models.loading", "Model": "models.model"}.get(name, "inference")
    return getattr(import_module(f"slotwise.{module}"), name)
