"""A run folder's `summary.json`, and `slotwise report`, which prints it."""

import argparse
import re
import shlex
import textwrap
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from slotwise.errors import InputError, run_command
from slotwise.files import Row, read_json, read_rows, write_json

SUMMARY_NAME = "summary.json"
FORMAT_VERSION = 1
ABSENT = "-"


def read_evaluations(folder: Path) -> dict[str, Row]:
    path = folder / SUMMARY_NAME
    if not path.exists():
        return {}
    summary = read_json(path)
    if not isinstance(summary, dict) or summary.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} is not a run summary that this version of slotwise can read")
    return summary["evaluations"]


def rows_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.results.jsonl"


def save_evaluation(folder: Path, name: str, summary: Row) -> None:
    with FileLock(folder / f".{SUMMARY_NAME}.lock"):  # evaluations may share a folder
        evaluations = read_evaluations(folder) | {name: summary}
        write_json(folder / SUMMARY_NAME, {"format_version": FORMAT_VERSION, "evaluations": evaluations})


def printable(text: str) -> str:
    """Model text without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def show_planning(planning: Row) -> dict[str, str]:
    forms = {"overruled": "{:.0%}", "left_to_right": "{:.0%}", "visit_entropy": "{:.2f} bits"}
    return {
        key.replace("_", " "): ABSENT if planning.get(key) is None else form.format(planning[key])
        for key, form in forms.items()
    }


def results_table(evaluations: Mapping[str, Row]) -> str:
    rows = [
        {
            "evaluation": name,
            "solved": f"{summary['correct']}/{summary['problems']}",
            "accuracy": f"{summary['accuracy']:.1%}",
            "95% interval": "{:.0%}-{:.0%}".format(*summary["interval"]),
            "no answer": str(summary["no_answer"]),
            "unfinished": str(summary["unfinished"]),
            "forward tokens": f"{summary['forward_tokens']:,}",
            "seconds": f"{summary['seconds']:.1f}",
            **show_planning(summary.get("planning", {})),
        }
        for name, summary in evaluations.items()
    ]
    titles = [title for title in rows[0] if any(row[title] != ABSENT for row in rows)]
    lines = [titles, *([row[title] for title in titles] for row in rows)]
    first, *rest = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in lines)


def solved_example(folder: Path) -> str | None:
    """A problem that the run's best evaluation solved, and the command that solves it again."""
    name, summary = max(read_evaluations(folder).items(), key=lambda item: item[1]["accuracy"])
    row = next((row for row in read_rows(rows_path(folder, name)) if row["correct"]), None)
    if row is None:
        return None
    command = shlex.join(["slotwise", "solve", *summary["solve_flags"], row["problem"]])
    return printable(
        f"{name} solved {row['problem']}\n{textwrap.indent(row['output'], '    ')}\nTry it:\n    {command}"
    )


def report(folders: list[Path]) -> str:
    evaluations: dict[str, Row] = {}
    for folder in folders:
        if not (own := read_evaluations(folder)):
            raise InputError(f"{folder} holds no evaluation: it has no {SUMMARY_NAME}")
        evaluations |= {
            f"{folder}: {name}" if len(folders) > 1 else name: summary for name, summary in own.items()
        }
    return "\n\n".join([results_table(evaluations), *filter(None, map(solved_example, folders))])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="slotwise report", description="Print the results of runs.")
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+", help="a run folder")
    print(report(parser.parse_args(argv).folders))


if __name__ == "__main__":
    run_command(main)
