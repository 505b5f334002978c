"""`slotwise report`: print the results in run folders."""

import argparse
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from slotwise.errors import InputError, run_command
from slotwise.files import Row, read_rows
from slotwise.inference.run_folder import CURVES, EVALUATIONS, SUMMARY_NAME, read_summary, rows_path

ABSENT = "-"


def printable(text: str) -> str:
    """Model text without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def show_planning(planning: Row) -> dict[str, str]:
    forms = {"overruled": "{:.0%}", "left_to_right": "{:.0%}", "visit_entropy": "{:.2f} bits"}
    return {
        key.replace("_", " "): ABSENT if planning.get(key) is None else form.format(planning[key])
        for key, form in forms.items()
    }


def failed_judgements(thinking: Row) -> Iterator[str]:
    if failures := thinking["failures"]:
        causes = ", ".join(f"{cause}: {count:,}" for cause, count in failures.items())
        yield f"{sum(failures.values()):,} of {thinking['judgements']:,} judgements FAILED ({causes})"


def _remarks(summary: Row) -> Iterator[str]:
    """What a reader must know beside a row of the table."""
    if len(by_seed := summary.get("correct_by_seed", ())) > 1:
        yield f"solved by seed {', '.join(map(str, by_seed))}"
    if not (thinking := summary.get("thinking")):
        return
    yield f"{thinking['distinct'] / thinking['proposals']:.0%} of proposals distinct"
    if thinking["backups"]:
        yield f"backed up {thinking['backups']:,} times"
    if choices := thinking["choices"]:
        first, chance = thinking["chose_first"] / choices, thinking["first_by_chance"] / choices
        yield f"the first listed won {first:.0%} of single orders, against {chance:.0%} by chance"
    if thinking["reordered"]:
        yield f"all orders together overturned {thinking['overturned'] / thinking['reordered']:.0%} of them"
    yield from failed_judgements(thinking)


def _labelled(name: str, measured: Row) -> str:
    return f"{name} (diagnostic: {', '.join(labels)})" if (labels := measured.get("diagnostics")) else name


def _shown(form: str, value: object) -> str:
    return ABSENT if value is None else form.format(value)


def _pace(summary: Row) -> dict[str, str]:
    if "thinking" not in summary:
        return dict.fromkeys(("per minute", "s/step"), ABSENT)
    return {
        "per minute": f"{summary['problems_per_minute']:,.1f}",
        "s/step": f"{summary['seconds_per_step']:.3g}",
    }


def _table(rows: Sequence[Mapping[str, str]]) -> list[str]:
    titles = [title for title in rows[0] if any(row[title] != ABSENT for row in rows)]
    lines = [titles, *([row[title] for title in titles] for row in rows)]
    first, *rest = (max(map(len, column)) for column in zip(*lines, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in lines]


def results_table(evaluations: Mapping[str, Row]) -> str:
    rows = [
        {
            "evaluation": _labelled(name, summary),
            "solved": f"{summary['correct']}/{summary['problems'] * summary['settings'].get('seeds', 1)}",
            "accuracy": f"{summary['accuracy']:.1%}",
            "95% interval": "{:.0%}-{:.0%}".format(*summary["interval"]),
            "no answer": str(summary["no_answer"]),
            "unfinished": str(summary["unfinished"]),
            "rule check": {True: "on", False: "off", None: ABSENT}[summary["settings"].get("check_rules")],
            "forward tokens": f"{summary['forward_tokens']:,}",
            "seconds": f"{summary['seconds']:.1f}",
            **_pace(summary),
            **show_planning(summary.get("planning", {})),
        }
        for name, summary in evaluations.items()
    ]
    remarks = {name: "; ".join(_remarks(summary)) for name, summary in evaluations.items()}
    return "\n".join([*_table(rows), *(f"  {name}: {text}" for name, text in remarks.items() if text)])


def curve_table(name: str, curve: Row) -> str:
    rows = [
        {
            "proposals": str(point["proposals"]),
            "pass@k": _shown("{:.1%}", point["pass_at"]),
            "of first steps": _shown("{:.1%}", point["first_pass_at"]),
            "accuracy": f"{point['accuracy']:.1%}",
            "95% interval": "{:.0%}-{:.0%}".format(*point["interval"]),
            **_pace(point),
            "failed judgements": _shown("{:,}", sum(point["thinking"]["failures"].values()) or None),
        }
        for point in curve["points"]
    ]
    rules = "on" if curve["settings"]["check_rules"] else "off"
    title = (
        f"{_labelled(name, curve)}: rule check {rules}; pass@k from {curve['states']:,} states of solutions"
    )
    return "\n".join([title, *_table(rows)])


def solved_example(folder: Path, evaluations: Mapping[str, Row]) -> str | None:
    """A problem that the run's best evaluation solved, and the command that solves it again."""
    real = {name: summary for name, summary in evaluations.items() if not summary.get("diagnostics")}
    if not real:
        return None
    name, summary = max(real.items(), key=lambda item: item[1]["accuracy"])
    first_seed = read_rows(rows_path(folder, name))[: summary["problems"]]
    if (row := next((row for row in first_seed if row["correct"]), None)) is None:
        return None
    command = shlex.join(["slotwise", "solve", *summary["solve_flags"], row["problem"]])
    return printable(
        f"{name} solved {row['problem']}\n{textwrap.indent(row['output'], '    ')}\nTry it:\n    {command}"
    )


def report(folders: list[Path]) -> str:
    evaluations: dict[str, Row] = {}
    curves, examples = [], []
    for folder in folders:
        summary, place = read_summary(folder), f"{folder}: " if len(folders) > 1 else ""
        if not summary[EVALUATIONS] | summary[CURVES]:
            raise InputError(f"{folder} holds no evaluation: it has no {SUMMARY_NAME}")
        evaluations |= {place + name: own for name, own in summary[EVALUATIONS].items()}
        curves += [curve_table(place + name, curve) for name, curve in summary[CURVES].items()]
        examples.append(solved_example(folder, summary[EVALUATIONS]))
    return "\n\n".join(
        filter(None, [results_table(evaluations) if evaluations else None, *curves, *examples])
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="slotwise report", description="Print the results of runs.")
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+", help="a run folder")
    print(report(parser.parse_args(argv).folders))


if __name__ == "__main__":
    run_command(main)
