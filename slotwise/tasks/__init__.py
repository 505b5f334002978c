"""Tasks by name."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slotwise.errors import InputError, choose, require_at_least, unknown
from slotwise.settings import as_mapping, required, setting
from slotwise.tasks.base import Problem, Split, Task
from slotwise.tasks.game24 import Game24
from slotwise.tasks.gsm8k import GSM8K
from slotwise.tasks.sudoku import Sudoku

TASKS: dict[str, type[Task]] = {task.name: task for task in (Game24, GSM8K, Sudoku)}


def get_task(name: str | None, **options: Any) -> Task:
    """The named task, or the task of answering a free question."""
    task = choose("task", name, TASKS) if name else Task
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(task)}
    for option, value in options.items():
        if option not in types:
            raise unknown(f"option of {name}", option, types)
        if not isinstance(value, types[option]):
            raise InputError(f"{value!r} is not a valid {option} for {name}")
    return task(**options)


@dataclass(kw_only=True)
class ProblemSettings:
    """Which problems a command works on."""

    task: str = required(f"one of {', '.join(TASKS)}")
    task_kwargs: str | None = setting(None, "the task's options, such as '{max_number: 30}'")
    data: Path | None = setting(
        None, "a JSONL, JSON, CSV or Parquet file to use in place of the task's own set"
    )
    split: Split = setting("test", "which problems; a --data file without splits is used whole")
    limit: int | None = setting(None, "use at most this many problems")

    def __post_init__(self) -> None:
        require_at_least(1, self, "limit")
        self.open_task()

    def open_task(self) -> Task:
        return get_task(self.task, **as_mapping("task_kwargs", self.task_kwargs))


__all__ = ["TASKS", "Problem", "ProblemSettings", "Task", "get_task"]
