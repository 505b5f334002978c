"""`slotwise eval`: score a method on a task's problems, into a run folder."""

from typing import Any

from slotwise.errors import run_command
from slotwise.files import write_rows
from slotwise.inference.report import results_table
from slotwise.inference.run_folder import EVALUATIONS, require_unused, rows_path, save
from slotwise.inference.settings import parse_with_method
from slotwise.inference.trials import EvalSettings, Trial
from slotwise.journal import journal_for
from slotwise.settings import as_flags, changed


def read_settings(argv: list[str]) -> list[Any]:
    return parse_with_method("eval", EvalSettings, argv)


def main(argv: list[str]) -> None:
    settings, shared, method = read_settings(argv)
    folder, name = settings.output_dir, settings.name or method.name
    require_unused(folder, name)
    trial = Trial(settings, shared, method)
    with journal_for(rows_path(folder, name), trial.identity()) as journal:
        rows, summary = trial.score(name, journal, method)
        summary |= trial.provenance()
        summary["solve_flags"] = as_flags({"task": settings.task} | changed(shared) | changed(method))
        write_rows(rows_path(folder, name), rows)
        save(folder, EVALUATIONS, name, summary)
    print(results_table({name: summary}))


if __name__ == "__main__":
    run_command(main)
