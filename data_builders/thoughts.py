"""`slotwise thoughts`: build a task's training records."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from tqdm import tqdm

from slotwise.errors import InputError, run_command
from slotwise.files import Row, write_rows
from slotwise.models.card import Unit
from slotwise.settings import parse, required, setting
from slotwise.tasks import Problem, ProblemSettings, Task
from slotwise.tasks.base import NO, YES, Split, Thoughts


@dataclass(kw_only=True)
class ThoughtsSettings(ProblemSettings):
    output: Path = required("the .jsonl or .parquet file to write")
    split: Split = setting("train", "which problems; a --data file without splits is used whole")
    unit: Unit | None = setting(
        None, "the target: the next step, a whole solution, or an evaluator's reply; by default the task's"
    )
    any_move: bool = setting(
        False, "also keep legal steps that lead nowhere; such records teach the rules alone"
    )
    step_shares: list[float] | None = setting(
        None,
        "the share of records to keep at step 0, 1, ...; a search finds far more late steps than first ones",
    )
    exclude: list[Path] = field(default_factory=list, metadata={"help": "files of problems to leave out"})
    seed: int = setting(0, "decides which records step_shares keeps")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= share <= 1 for share in self.step_shares or ()):
            raise InputError(f"step_shares must lie between 0 and 1, not {self.step_shares}")


def build_records(
    task: Task, problems: Iterable[Problem], unit: Unit, any_move: bool = False
) -> Iterator[Row]:
    if any_move and unit != "thought":
        raise InputError("any_move applies to thought records only")
    if (any_move or unit == "verdict") and not task.lists_moves:
        raise InputError(f"{task.name} has no search that lists wrong steps, which these records need")
    asked: set[str] = set()  # states recur between problems
    for problem in problems:
        prompt = task.prompt(problem.statement)
        shared = {
            "problem": problem.statement,
            "problem_id": task.problem_id(problem.statement),
            "task": task.name,
            "unit": unit,
        }
        if unit == "answer":
            for solution in task.solutions(problem):
                yield _record(prompt, (), "\n".join(solution)) | shared
        elif unit == "thought":
            for earlier, thought, good in task.steps(problem):
                if good or any_move:
                    yield _record(prompt, earlier, thought) | shared
        else:
            for earlier, thought, good in task.steps(problem):
                if (question := task.question(problem.statement, (*earlier, thought))) not in asked:
                    asked.add(question)
                    yield _record(question, (), YES if good else NO) | shared


def _record(prompt: str, earlier: Thoughts, target: str) -> Row:
    messages = [{"role": "user", "content": prompt}]
    if earlier:  # an unfinished turn, which is how TRL reads a prompt that ends with the assistant
        messages.append({"role": "assistant", "content": "\n".join(earlier) + "\n"})
    completion = [{"role": "assistant", "content": target}]
    return {"prompt": messages, "completion": completion, "thoughts": list(earlier), "step": len(earlier)}


def read_settings(argv: list[str]) -> list[Any]:
    return parse("thoughts", [ThoughtsSettings], argv)


def main(argv: list[str]) -> None:
    (settings,) = read_settings(argv)
    if settings.output.resolve() in {path.resolve() for path in (settings.data, *settings.exclude) if path}:
        raise InputError(f"the output would overwrite the input {settings.output}")
    task = settings.open_task()
    unit = settings.unit or task.unit
    skipped = {task.problem_id(problem.statement) for path in settings.exclude for problem in task.read(path)}

    def wanted(problem: Problem) -> bool:
        """Neither excluded nor a repeat."""
        new = (problem_id := task.problem_id(problem.statement)) not in skipped
        skipped.add(problem_id)
        return new

    problems = itertools.islice(filter(wanted, task.problems(settings.split, settings.data)), settings.limit)
    counts: Counter[str] = Counter()
    rng, shares = Random(settings.seed), dict(enumerate(settings.step_shares or ()))

    def counted() -> Iterator[Row]:
        progress = tqdm(problems, "records", total=settings.limit, unit=" problems")
        for record in build_records(task, progress, unit, settings.any_move):
            if rng.random() < shares.get(record["step"], 1):
                counts[record["problem_id"]] += 1
                yield record
        if not counts:
            raise InputError("no records to write: every problem was excluded or has no solution")

    write_rows(settings.output, counted())
    print(f"Wrote {counts.total():,} {unit} records from {len(counts):,} problems to {settings.output}")


if __name__ == "__main__":
    run_command(main)
