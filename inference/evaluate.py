"""`slotwise eval`: score a method on a task's problems, into a run folder."""

import json
import math
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from slotwise.errors import InputError, run_command
from slotwise.files import Row, write_rows
from slotwise.grade import grade_all
from slotwise.inference.decisions import Planning
from slotwise.inference.generation import stream
from slotwise.inference.method import Result
from slotwise.inference.report import read_evaluations, results_table, rows_path, save_evaluation
from slotwise.inference.settings import parse_with_method
from slotwise.settings import as_flags, changed, library_versions, required, setting
from slotwise.tasks import Grade, Problem, ProblemSettings, Task


@dataclass(kw_only=True)
class EvalSettings(ProblemSettings):
    output_dir: Path = required("the run folder; it may hold several evaluations")
    name: str | None = setting(None, "this evaluation's name in the run folder; by default the method's")
    keep_trained_problems: bool = setting(
        False, "a diagnostic: also score problems that the models were trained on"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is not None and not re.fullmatch(r"\w[\w.-]*", self.name):
            raise InputError(f"name must be made of letters, digits, '_', '.' and '-', not {self.name!r}")


def read_settings(argv: list[str]) -> list[Any]:
    return parse_with_method("eval", EvalSettings, argv)


def main(argv: list[str]) -> None:
    settings, shared, method = read_settings(argv)
    name = settings.name or method.name
    if name in read_evaluations(settings.output_dir):
        raise InputError(
            f"{settings.output_dir} already has an evaluation called {name!r}; give another --name"
        )
    task = settings.open_task()
    task.check_grader()
    method.check_files()
    offered = list(task.problems(settings.split, settings.data))
    if not offered:
        raise InputError(f"{task.name} has no {settings.split} problems with these settings")
    settings.output_dir.mkdir(parents=True, exist_ok=True)

    model, evaluator = shared.load_models()
    trained = {*model.card.trained_problems, *method.trained_problems()}
    trained.update(evaluator.card.trained_problems if evaluator else ())
    unseen = offered if settings.keep_trained_problems else _unseen(task, offered, trained)
    problems = unseen[: settings.limit]
    statements = [problem.statement for problem in problems]

    start = time.perf_counter()
    results = stream(model, statements, method, task, evaluator, shared.batch_size, shared.batch_tokens)
    by_index = dict(tqdm(results, name, total=len(problems), unit=" problems"))
    seconds = time.perf_counter() - start

    grades = grade_all(
        task, ((problem, by_index[index].text or "") for index, problem in enumerate(problems))
    )
    rows = [_row(task, problems[index], by_index[index], grade) for index, grade in enumerate(grades)]
    write_rows(rows_path(settings.output_dir, name), rows)
    resolved = (
        asdict(settings) | asdict(shared) | asdict(method) | {"dtype": model.dtype, "device": model.device}
    )
    summary = _summarise(rows) | {
        "planning": Planning.of([d for result in by_index.values() for d in result.decisions])._asdict(),
        "seconds": round(seconds, 3),
        "trained_problems_left_out": len(offered) - len(unseen),
        "settings": json.loads(json.dumps(resolved, default=str)),
        "solve_flags": as_flags({"task": settings.task} | changed(shared) | changed(method)),
        "versions": library_versions(),
    }
    save_evaluation(settings.output_dir, name, summary)
    print(results_table({name: summary}))


def _unseen(task: Task, problems: list[Problem], trained: set[str]) -> list[Problem]:
    unseen = [problem for problem in problems if task.problem_id(problem.statement) not in trained]
    if len(unseen) < len(problems):
        message = (
            f"{len(problems) - len(unseen):,} of the {len(problems):,} problems were in the training records"
        )
        if not unseen:
            raise InputError(f"{message}; evaluate on others, or build the records with --exclude")
        print(
            f"{message} and are left out; build the records with --exclude to score them all", file=sys.stderr
        )
    return unseen


def _row(task: Task, problem: Problem, result: Result, grade: Grade) -> Row:
    return {
        "problem_id": task.problem_id(problem.statement),
        "problem": problem.statement,
        "output": result.text,
        "answer": grade.answer,
        "correct": grade.correct,
        **grade.details,
        "finished": result.finished,
        "generated_tokens": len(result.token_ids),
        "forward_tokens": result.forward_tokens,
        "slot_order": result.slot_order,
        "planning": result.planning._asdict(),
        "candidates": [[candidate._asdict() for candidate in step] for step in result.candidates],
    }


def _summarise(rows: Sequence[Row]) -> dict[str, Any]:
    correct = sum(row["correct"] for row in rows)
    return {
        "accuracy": correct / len(rows),
        "interval": wilson_interval(correct, len(rows)),
        "problems": len(rows),
        "correct": correct,
        "no_answer": sum(row["answer"] is None for row in rows),
        "empty": sum(not row["output"].strip() for row in rows),
        "unfinished": sum(not row["finished"] for row in rows),
        "generated_tokens": sum(row["generated_tokens"] for row in rows),
        "forward_tokens": sum(row["forward_tokens"] for row in rows),
    }


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion."""
    z = 1.96
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


if __name__ == "__main__":
    run_command(main)
