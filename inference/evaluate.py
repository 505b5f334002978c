"""`slotwise eval`: score one or more methods on a task's problems, into a run folder."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from slotwise.errors import run_command
from slotwise.inference.crew import Crew
from slotwise.inference.method import Method
from slotwise.inference.report import publish
from slotwise.inference.reporting.tables import comparisons_table, results_table
from slotwise.inference.run_folder import EVALUATIONS, find, rows_path, save, taken
from slotwise.inference.scores import pace
from slotwise.inference.settings import DEFAULT_METHOD, InferenceSettings, flags_for, parse_with_method
from slotwise.inference.trials import EvalSettings, Trial, resolved
from slotwise.journal import journal_for
from slotwise.settings import LOGISTICS, as_flags, changed, expand_config, peek


class Evaluation(NamedTuple):
    settings: EvalSettings
    shared: InferenceSettings
    method: Method


def read_settings(argv: list[str]) -> dict[str, Evaluation]:
    """By their names. `--method` may list several, and each takes the settings that it has."""
    methods, argv = peek(expand_config(argv), "method", "+")
    methods = list(dict.fromkeys(methods or [DEFAULT_METHOD]))
    evaluations = {}
    for method in methods:
        own = Evaluation(*parse_with_method("eval", EvalSettings, flags_for(method, methods, argv)))
        name = own.settings.name
        evaluations[f"{name}.{method}" if name and len(methods) > 1 else name or method] = own
    return evaluations


def _require_like_settings(name: str, evaluation: Evaluation) -> None:
    """Refuse a name that is taken by other settings, before any model is loaded."""
    if earlier := find(folder := evaluation.settings.output_dir, name):
        own = resolved(*evaluation)
        keys = own.keys() - LOGISTICS - {"output_dir", "name", "dtype", "judge"}  # the last two are resolved
        if any(earlier["settings"].get(key) != own[key] for key in keys):
            raise taken(folder, name)


def _evaluate(evaluations: Mapping[str, Evaluation], crew: Crew) -> None:
    for name, evaluation in evaluations.items():
        _require_like_settings(name, evaluation)
    trials = [Trial(crew, settings, shared, [method]) for settings, shared, method in evaluations.values()]
    folder = trials[0].settings.output_dir
    for (name, (settings, shared, method)), trial in zip(evaluations.items(), trials, strict=True):
        if earlier := find(folder, name):
            if earlier.get("fingerprint") != trial.fingerprint(method):
                raise taken(folder, name)
            print(f"{name}: already finished", file=sys.stderr)
            continue
        with journal_for(rows_path(folder, name), trial.identity(method)) as journal:
            ((rows, summary, entries),) = trial.score(name, journal, {name: method})
            summary |= pace(summary, entries) | trial.provenance(method)
            summary["solve_flags"] = as_flags({"task": settings.task} | changed(shared) | changed(method))
            save(folder, EVALUATIONS, name, summary | {"fingerprint": trial.fingerprint(method)}, rows)

    runs = publish(folder)
    print(results_table({name: runs.evaluations[name].summary for name in evaluations}))
    if own := [pair for pair in runs.comparisons if {pair["first"], pair["second"]} <= evaluations.keys()]:
        print(f"\n{comparisons_table(own)}")


def main(argv: list[str]) -> None:
    Crew().run(partial(_evaluate, read_settings(argv)))


if __name__ == "__main__":
    run_command(main)
