"""Typed settings from flags and YAML. Both go through one parser, so both are checked alike."""

import argparse
import dataclasses
import json
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from slotwise.errors import InputError, unknown
from slotwise.files import parse_yaml, read_yaml

# These decide where and how fast work is done, and not its results.
LOGISTICS = frozenset(
    {"device", "batch_size", "batch_tokens", "fast_paths", "concurrency", "timeout", "max_retries"}
    | {"server_url", "evaluator_url", "evaluator_device"}
)
_TRUTH_VALUES = ("true", "false", "yes", "no", "t", "f", "y", "n", "1", "0")


def setting(default: Any, help: str) -> Any:
    """A dataclass field with the help text of its flag."""
    return dataclasses.field(default=default, metadata={"help": help})


def required(help: str) -> Any:
    return dataclasses.field(metadata={"help": help})


def as_mapping(name: str, text: str | None) -> dict[str, Any]:
    """The value of a setting that holds a JSON or YAML mapping."""
    mapping = parse_yaml(text or "{}", name)
    if not isinstance(mapping, dict):
        raise InputError(f"{name} must be a mapping such as '{{key: value}}', not {text!r}")
    return mapping


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """The command line that means the same as a YAML mapping. A null leaves its setting at the default."""
    flags = []
    for name, value in settings.items():
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)] if value else []
        elif isinstance(value, dict):
            flags.append(f"--{name}={json.dumps(value)}")
        elif value is not None:
            # YAML reads the bare `no` of `save_strategy: no` as false; boolean flags accept `no` too.
            flags.append(f"--{name}={'no' if value is False else value}")
    return flags


def names_of(settings: type) -> set[str]:
    return {field.name for field in dataclasses.fields(settings)}


def changed(settings: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return {field.name: value for field, value in values if value != field.default}


def peek(argv: Sequence[str], name: str, nargs: str | None = None) -> tuple[Any, list[str]]:
    """One flag's value, and the command line without it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}", nargs=nargs)
    found, rest = parser.parse_known_args(argv)
    return getattr(found, name), rest


def expand_config(argv: Sequence[str]) -> list[str]:
    """Replace `--config FILE` by the file's settings, ahead of the flags that override them."""
    config, flags = peek(argv, "config")
    return as_flags(read_yaml(Path(config))) + flags if config else flags


def parse(
    prog: str, classes: Sequence[type], argv: Sequence[str], positional: str | None = None
) -> list[Any]:
    """One instance of each dataclass, followed by the positional argument if the command has one."""
    from transformers import HfArgumentParser

    class Parser(HfArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(message)

    parser = Parser(
        classes, prog=f"slotwise {prog}", usage=f"%(prog)s [settings] {positional or ''}", allow_abbrev=False
    )
    parser.add_argument("--config", help="a YAML file of these settings; flags override it")
    if positional:
        parser.add_argument(positional)
    argv = expand_config(argv)
    known = {flag[2:] for flag in parser._option_string_actions}
    for flag in argv:
        if flag.startswith("--") and (name := flag[2:].partition("=")[0]) and name not in known:
            raise unknown("setting", name, (name for name in known if "-" not in name))
    if (
        positional
        and len(argv) > 1
        and argv[-1].lower() not in _TRUTH_VALUES
        and not argv[-1].startswith("--")
    ):
        before = parser._option_string_actions.get(argv[-2])
        if before and before.nargs == "?":  # a switch, which would take the last word as its value
            argv.insert(-1, "true")
    values = vars(parser.parse_args(argv))
    try:
        parsed = [
            cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.init})
            for cls in classes
        ]
    except ValueError as error:  # transformers and TRL refuse bad values this way
        raise InputError(str(error)) from error
    return [*parsed, values[positional]] if positional else parsed


def library_versions() -> dict[str, str]:
    """The versions that a result depends on."""
    return {
        name: metadata.version(name) for name in ("slotwise", "torch", "transformers", "peft", "accelerate")
    }
