"""`slotwise proposals`: what more proposals buy, in single-step pass@k and in problems solved."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import Any

from tqdm import tqdm

from slotwise.errors import InputError, require_at_least, run_command
from slotwise.files import Row, digest, write_rows
from slotwise.grade import grade_all
from slotwise.inference.evaluators.diagnostics import is_good
from slotwise.inference.method import Job
from slotwise.inference.report import curve_table
from slotwise.inference.run_folder import CURVES, require_unused, rows_path, save
from slotwise.inference.scheduler import run
from slotwise.inference.settings import parse_with_method
from slotwise.inference.think import Think
from slotwise.inference.trials import EvalSettings, Trial
from slotwise.journal import Journal, journal_for
from slotwise.settings import setting
from slotwise.tasks.base import Problem, Task, Thoughts


@dataclass(kw_only=True)
class ProposalsSettings(EvalSettings):
    name: str = setting("proposals", "this measurement's name in the run folder")
    samples: int = setting(32, "independent proposals from each state, for pass@k")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "samples")


def read_settings(argv: list[str]) -> list[Any]:
    """`--proposals` is the most that are tried."""
    defaults = [f"--method={Think.name}", "--proposals=10"]
    settings, shared, method = parse_with_method("proposals", ProposalsSettings, argv, defaults=defaults)
    if not isinstance(method, Think):
        raise InputError(f"only {Think.name} makes proposals")
    if settings.samples < method.proposals:
        raise InputError(f"pass@{method.proposals} needs at least {method.proposals} samples")
    return [settings, shared, method]


def pass_at(k: int, samples: int, good: int) -> float:
    """The unbiased estimate (Chen et al., 2021) of the chance that k independent samples hold a good one."""
    return 1 - math.comb(samples - good, k) / math.comb(samples, k)


def _states(task: Task, problem: Problem) -> list[Thoughts]:
    """The states along a solution whose next step can be judged: without a solver, only the last."""
    solution = next(iter(task.solutions(problem)), ())
    return [solution[:end] for end in range(len(solution))] if task.lists_moves else [solution[:-1]]


def _single_steps(trial: Trial, journal: Journal, method: Think) -> Iterator[Row]:
    task, batch = trial.task, (trial.shared.batch_size, trial.shared.batch_tokens)
    states = {
        digest(f"{method.proposals} {problem.statement} {state}"): (problem, state)
        for problem in trial.problems
        for state in _states(task, problem)
    }
    missing = [(key, problem, state) for key, (problem, state) in states.items() if key not in journal]
    programs = (
        method.propose(Job(trial.model, None, task, problem.statement, Random(f"{method.seed} {key}")), state)
        for key, problem, state in missing
    )
    for index, proposed in tqdm(run(programs, *batch), "single steps", len(missing), unit=" states"):
        journal[missing[index][0]] = [[chain.thoughts, chain.votes, chain.finished] for chain in proposed]

    chains = [
        (key, tuple(chain), votes, finished) for key in states for chain, votes, finished in journal[key]
    ]
    grades = grade_all(task, ((states[key][0], "\n".join(chain)) for key, chain, _, done in chains if done))
    good: Counter[str] = Counter()
    for key, chain, votes, finished in chains:
        good[key] += votes * bool(next(grades).correct if finished else is_good(task, states[key][0], chain))
    for key, (problem, state) in states.items():
        counts = {"samples": method.proposals, "distinct": len(journal[key]), "good": good[key]}
        yield {"problem": problem.statement, "thoughts": list(state), **counts}


def _mean_pass_at(k: int, states: Sequence[Row]) -> float | None:
    return fmean(pass_at(k, state["samples"], state["good"]) for state in states) if states else None


def main(argv: list[str]) -> None:
    settings, shared, method = read_settings(argv)
    folder, name = settings.output_dir, settings.name
    require_unused(folder, name)
    trial = Trial(settings, shared, method)
    assert trial.evaluator is not None
    method = replace(method, judge=method.judge_of(trial.task, trial.evaluator))  # the same at every count
    with journal_for(rows_path(folder, name), trial.identity()) as journal:
        counts = range(1, method.proposals + 1)
        solved = [trial.score(f"{k} proposals", journal, replace(method, proposals=k))[1] for k in counts]
        # The estimator holds for independent samples only.
        states = list(
            _single_steps(
                trial, journal, replace(method, proposals=settings.samples, diversity="independent")
            )
        )
        openings = [state for state in states if not state["thoughts"]]
        points = [
            {"proposals": k, "pass_at": _mean_pass_at(k, states), "first_pass_at": _mean_pass_at(k, openings)}
            | summary
            for k, summary in zip(counts, solved, strict=True)
        ]
        curve = {"points": points, "states": len(states)} | trial.provenance()
        write_rows(rows_path(folder, name), states)
        save(folder, CURVES, name, curve)
    print(curve_table(name, curve))


if __name__ == "__main__":
    run_command(main)
