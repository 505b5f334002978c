"""Running a method on a task's unseen problems, resumably, and grading and summing up the results."""

import json
import math
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from slotwise.errors import InputError, require_at_least
from slotwise.files import Row, digest
from slotwise.grade import grade_all
from slotwise.inference.decisions import Decision, Planning
from slotwise.inference.generation import stream
from slotwise.inference.method import Method, Result
from slotwise.inference.settings import InferenceSettings
from slotwise.inference.think import Think
from slotwise.inference.tree import Tally
from slotwise.journal import Journal
from slotwise.settings import library_versions, required, setting
from slotwise.tasks import Problem, ProblemSettings


@dataclass(kw_only=True)
class EvalSettings(ProblemSettings):
    output_dir: Path = required("the run folder; it may hold several evaluations")
    name: str | None = setting(None, "this evaluation's name in the run folder; by default the method's")
    seeds: int = setting(1, "runs of each problem, with seeds that count up from --seed")
    keep_trained_problems: bool = setting(
        False, "a diagnostic: also score problems that the models were trained on"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "seeds")
        if self.name is not None and not re.fullmatch(r"\w[\w.-]*", self.name):
            raise InputError(f"name must be made of letters, digits, '_', '.' and '-', not {self.name!r}")


class Trial:
    """The problems and the loaded models of an evaluation."""

    def __init__(self, settings: EvalSettings, shared: InferenceSettings, method: Method) -> None:
        self.settings, self.shared, self.method = settings, shared, method
        self.task = task = settings.open_task()
        task.check_grader()
        method.check_files()
        offered = list(task.problems(settings.split, settings.data))
        if not offered:
            raise InputError(f"{task.name} has no {settings.split} problems with these settings")
        settings.output_dir.mkdir(parents=True, exist_ok=True)

        self.model, self.evaluator = shared.load_models(offered)
        unseen = offered if settings.keep_trained_problems else self._unseen(offered)
        self.problems, self._left_out = unseen[: settings.limit], len(offered) - len(unseen)

    def _unseen(self, problems: list[Problem]) -> list[Problem]:
        trained = {*self.model.card.trained_problems, *self.method.trained_problems()}
        trained.update(self.evaluator.trained_problems if self.evaluator else ())
        unseen = [problem for problem in problems if self.task.problem_id(problem.statement) not in trained]
        if seen := len(problems) - len(unseen):
            message = f"{seen:,} of the {len(problems):,} problems were in the training records"
            if not unseen:
                raise InputError(f"{message}; evaluate on others, or build the records with --exclude")
            remedy = "build the records with --exclude to score them all"
            print(f"{message} and are left out; {remedy}", file=sys.stderr)
        return unseen

    def identity(self) -> Row:
        """What must not change while a journal is being filled."""
        task = {"task": self.task.name, "task_kwargs": self.settings.task_kwargs}
        return task | self.shared.identity() | asdict(self.method) | {"set of weights": self.model.signature}

    def provenance(self) -> Row:
        resolved = asdict(self.settings) | asdict(self.shared) | asdict(self.method)
        resolved |= {"dtype": self.model.dtype, "device": self.model.device}
        diagnostics = []
        if isinstance(self.method, Think) and self.evaluator:
            resolved["judge"] = self.method.judge_of(self.task, self.evaluator)
            diagnostics = self.method.diagnostics(self.evaluator)
        return {
            "diagnostics": diagnostics,
            "trained_problems_left_out": self._left_out,
            "settings": json.loads(json.dumps(resolved, default=str)),
            "versions": library_versions(),
        }

    def score(self, title: str, journal: Journal, method: Method) -> tuple[list[Row], Row]:
        """A graded row for each seed and problem, and their summary."""
        seeds = range(method.seed, method.seed + self.settings.seeds)
        runs = [(problem, seed) for seed in seeds for problem in self.problems]
        entries = [
            entry for seed in seeds for entry in self._solve(title, journal, replace(method, seed=seed))
        ]
        outputs = (
            (problem, entry["row"]["output"]) for (problem, _), entry in zip(runs, entries, strict=True)
        )
        rows = [
            {
                "problem_id": self.task.problem_id(problem.statement),
                "problem": problem.statement,
                "seed": seed,
            }
            | {"answer": grade.answer, "correct": grade.correct, **grade.details, **entry["row"]}
            for (problem, seed), entry, grade in zip(
                runs, entries, grade_all(self.task, outputs), strict=True
            )
        ]
        decisions = [Decision(**decision) for entry in entries for decision in entry["decisions"]]
        summary = _summarise(rows, seeds, sum(entry["seconds"] for entry in entries))
        return rows, summary | {"planning": Planning.of(decisions)._asdict()}

    def _solve(self, title: str, journal: Journal, method: Method) -> list[Row]:
        """The journal's entry for each problem. Those with a failed judgement are tried again."""
        keys = [digest(f"{title} {method.seed} {problem.statement}") for problem in self.problems]
        missing = [at for at, key in enumerate(keys) if key not in journal or journal[key]["failed"]]
        statements = [self.problems[at].statement for at in missing]
        batch = self.shared.batch_size, self.shared.batch_tokens
        results = stream(self.model, statements, method, self.task, self.evaluator, *batch)
        done, last = len(keys) - len(missing), time.perf_counter()
        for index, result in tqdm(results, title, total=len(keys), initial=done, unit=" problems"):
            now = time.perf_counter()
            journal[keys[missing[index]]], last = _entry(result, now - last), now
        return [journal[key] for key in keys]


def _entry(result: Result, seconds: float) -> Row:
    """`seconds` are those since the result before it, so they add up to the run's."""
    row = {
        "output": result.text or "",
        "finished": result.finished,
        "generated_tokens": len(result.token_ids),
        "forward_tokens": result.forward_tokens,
        "slot_order": result.slot_order,
        "planning": result.planning._asdict(),
        "candidates": [list(map(vars, step)) for step in result.candidates],
    }
    if result.tally:
        row |= {"dropped": list(map(vars, result.dropped)), "thinking": result.tally.as_row()}
    decisions = [
        {"slots": d.slots, "filled": d.filled, "rewards": d.rewards, "visits": d.visits}
        for d in result.decisions
    ]
    failed = bool(result.tally and result.tally.failures)
    return {"row": row, "decisions": decisions, "seconds": seconds, "failed": failed}


def _summarise(rows: Sequence[Row], seeds: range, seconds: float) -> dict[str, Any]:
    correct, problems = sum(row["correct"] for row in rows), len(rows) // len(seeds)
    summary = {
        "accuracy": correct / len(rows),
        # More seeds are not more problems.
        "interval": wilson_interval(correct / len(seeds), problems),
        "problems": problems,
        "correct": correct,
        "correct_by_seed": [sum(row["correct"] for row in rows if row["seed"] == seed) for seed in seeds],
        "no_answer": sum(row["answer"] is None for row in rows),
        "empty": sum(not row["output"].strip() for row in rows),
        "unfinished": sum(not row["finished"] for row in rows),
        "generated_tokens": sum(row["generated_tokens"] for row in rows),
        "forward_tokens": sum(row["forward_tokens"] for row in rows),
        "seconds": round(seconds, 3),
        "problems_per_minute": 60 * len(rows) / seconds,
    }
    if "thinking" in rows[0]:
        tally = Tally.total(row["thinking"] for row in rows)
        summary |= {"thinking": tally.as_row(), "seconds_per_step": seconds / tally.steps}
    return summary


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion."""
    z = 1.96
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)
