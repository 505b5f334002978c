"""The settings of the commands that run a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils import logging

from slotwise.errors import InputError, choose, require_at_least
from slotwise.inference import METHODS, Think
from slotwise.inference.generation import BATCH_SIZE
from slotwise.models.loading import load
from slotwise.models.model import Model
from slotwise.settings import expand_config, names_of, parse, peek, setting

DEFAULT_METHOD = "denoise"


@dataclass(kw_only=True)
class LoadSettings:
    model_name_or_path: str | None = setting(None, "a folder or hub id; by default the adapter's base")
    adapter: str | None = setting(None, "a LoRA adapter's folder or hub id")
    model_revision: str | None = setting(None, "the hub branch, tag or commit of the model")
    dtype: str | None = setting(None, "by default bfloat16 on a GPU and float32 on the CPU")
    device: str | None = setting(None, "by default the GPU if there is one")
    max_length: int | None = setting(None, "the context length; by default the model's")
    batch_size: int = setting(BATCH_SIZE, "problems that run together")
    batch_tokens: int | None = setting(
        None, "tokens in one forward pass; by default 4096 on the CPU, 16384 on a GPU"
    )

    def __post_init__(self) -> None:
        require_at_least(1, self, "max_length", "batch_size", "batch_tokens")

    def require_model(self) -> None:
        if not (self.model_name_or_path or self.adapter):
            raise InputError("give a model_name_or_path, an adapter, or both")

    def load_model(self) -> Model:
        logging.disable_progress_bar()
        name, adapter = (
            (self.model_name_or_path, self.adapter) if self.model_name_or_path else (self.adapter, None)
        )
        placement: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        return load(str(name), adapter, revision=self.model_revision, max_length=self.max_length, **placement)


@dataclass(kw_only=True)
class InferenceSettings(LoadSettings):
    evaluator: str | None = setting(
        None, "think's judge: the folder or hub id of a language model, or of an adapter"
    )
    method: str = setting(
        DEFAULT_METHOD, f"one of {', '.join(METHODS)}; with --help, lists that method's settings"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_model()
        if bool(self.evaluator) != (self.method == Think.name):
            raise InputError(
                "--method think and --evaluator go together: the evaluator is the language model that picks"
            )

    def load_models(self) -> tuple[Model, Model | None]:
        """The model and the evaluator."""
        model = self.load_model()
        return model, load(self.evaluator, dtype=self.dtype, device=self.device) if self.evaluator else None


def parse_with_method(prog: str, own: type, argv: Sequence[str], positional: str | None = None) -> list[Any]:
    """The command's own settings, the shared ones and the method. Only the chosen method's flags exist."""
    argv = expand_config(argv)
    method = choose("method", peek(argv, "method")[0] or DEFAULT_METHOD, METHODS)
    flags = {flag[2:].partition("=")[0] for flag in argv if flag.startswith("--")}
    for flag in sorted(flags - names_of(method)):
        if owners := [other.name for other in METHODS.values() if flag in names_of(other)]:
            raise InputError(f"{flag} is a setting of {' and '.join(owners)}, not of {method.name}")
    return parse(prog, [own, InferenceSettings, method], argv, positional)
