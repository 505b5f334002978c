"""The files of a run folder: `summary.json`, and each measurement's rows."""

from pathlib import Path

from filelock import FileLock

from slotwise.errors import InputError
from slotwise.files import Row, read_json, write_json

SUMMARY_NAME = "summary.json"
FORMAT_VERSION = 1
EVALUATIONS, CURVES = "evaluations", "curves"  # what `eval` and `proposals` add to


def read_summary(folder: Path) -> Row:
    path = folder / SUMMARY_NAME
    summary = read_json(path) if path.exists() else {"format_version": FORMAT_VERSION}
    if not isinstance(summary, dict) or summary.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} is not a run summary that this version of slotwise can read")
    return {EVALUATIONS: {}, CURVES: {}} | summary


def read_evaluations(folder: Path) -> dict[str, Row]:
    return read_summary(folder)[EVALUATIONS]


def rows_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.results.jsonl"


def require_unused(folder: Path, name: str) -> None:
    summary = read_summary(folder)
    if name in summary[EVALUATIONS] | summary[CURVES]:
        raise InputError(f"{folder} already has an evaluation called {name!r}; give another --name")


def save(folder: Path, section: str, name: str, measured: Row) -> None:
    with FileLock(folder / f".{SUMMARY_NAME}.lock"):  # evaluations may share a folder
        summary = read_summary(folder)
        summary[section][name] = measured
        write_json(folder / SUMMARY_NAME, summary)
