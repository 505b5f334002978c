"""Reading tables and settings, and writing files that are either whole or absent."""

import csv
import hashlib
import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from slotwise.errors import InputError

Row = dict[str, Any]


def digest(text: str) -> str:
    """A short name for a text that is the same on every machine."""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 ({error.reason})") from None


def _parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), path)


def read_yaml(path: Path) -> Row:
    try:
        mapping = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(mapping, dict):
        raise InputError(f"{path} must hold a mapping of names to values")
    return mapping


def read_rows(path: Path) -> list[Row]:
    """The rows of a JSONL, JSON, CSV or Parquet file."""
    match path.suffix.lower():
        case ".jsonl":
            lines = enumerate(read_text(path).split("\n"), 1)
            rows = [_parse_json(line, f"{path}, line {number}") for number, line in lines if line.strip()]
        case ".json":
            rows = read_json(path)
        case ".csv":
            text = read_text(path)
            delimiter = max(",;\t", key=text.partition("\n")[0].count)  # spreadsheets save all three
            table = csv.DictReader(io.StringIO(text), delimiter=delimiter)
            rows = [row for row in table if any(str(value or "").strip() for value in row.values())]
        case ".parquet":
            import pyarrow.parquet

            try:
                rows = pyarrow.parquet.read_table(path).to_pylist()
            except pyarrow.ArrowInvalid as error:
                raise InputError(f"{path} is not valid Parquet: {error}") from None
        case _:
            raise InputError(f"{path}: expected a .jsonl, .json, .csv or .parquet file")
    if not rows or not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path} must hold one or more rows of named fields")
    return rows


def read_hub_rows(name: str, config: str | None, split: str) -> list[Row]:
    """The rows of a data set on the Hugging Face hub."""
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split).to_list()
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load split {split!r} of {name!r} from the hub ({error}); give a file of its rows instead"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once the block has ended without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Stream rows into a JSONL or Parquet file."""
    writers = {".jsonl": _write_jsonl, ".parquet": _write_parquet}
    if path.suffix.lower() not in writers:
        raise InputError(f"{path}: the output must be a .jsonl or .parquet file")
    with replacing(path) as partial:
        writers[path.suffix.lower()](partial, iter(rows))


def _write_jsonl(path: Path, rows: Iterator[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _write_parquet(path: Path, rows: Iterator[Row]) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    chunk = list(itertools.islice(rows, 10_000))
    # A column of empty lists has no item type to infer; ours hold text.
    schema = pa.schema(
        field.with_type(pa.list_(pa.string())) if field.type == pa.list_(pa.null()) else field
        for field in pa.Table.from_pylist(chunk).schema
    )
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while chunk:
            writer.write_table(pa.Table.from_pylist(chunk, schema))
            chunk = list(itertools.islice(rows, 10_000))
