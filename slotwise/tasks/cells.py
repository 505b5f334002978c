"""Reading the cells of a table's row, whichever kind of file it came from."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from slotwise.errors import InputError
from slotwise.files import Row

_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")


def find_value(row: Row, *names: str) -> Any:
    """The value under the first of these column names that has one, whatever the header's case."""
    cells = {str(column).strip().casefold(): value for column, value in row.items()}
    values = (cells.get(name.casefold()) for name in names)
    return next((value for value in values if value is not None and str(value).strip()), None)


def has_column(row: Row, *names: str) -> bool:
    return find_value(dict.fromkeys(row, True), *names) is not None


def no_value(row: Row, *names: str) -> InputError:
    cause = f"the columns are {list(row)}, and a table's first line must be its header"
    cause = "its cell is empty" if has_column(row, *names) else cause
    return InputError(f"no value under {' or '.join(map(repr, names))}; {cause}")


def value(row: Row, *names: str) -> Any:
    if (found := find_value(row, *names)) is None:
        raise no_value(row, *names)
    return found


def find_cell(row: Row, *names: str) -> str | None:
    return None if (found := find_value(row, *names)) is None else _text(found)


def cell(row: Row, *names: str) -> str:
    return _text(value(row, *names))


def _text(found: object) -> str:
    return str(found).replace("\r\n", "\n").strip()


def texts(nested: Any) -> list[str]:
    """The items of a list, or the keys and items of a mapping, in order.

    A CSV file holds such a cell as JSON, or as Python or NumPy prints it.
    """
    if isinstance(nested, str):
        with suppress(ValueError):
            nested = json.loads(nested)
    if isinstance(nested, str) and nested.lstrip().startswith(("[", "{")):
        return [ast.literal_eval(quoted) for quoted in _QUOTED.findall(nested)]
    if isinstance(nested, dict):
        return [text for key, items in nested.items() for text in (key, *texts(items))]
    if isinstance(nested, list):
        return [str(item) for item in nested]
    raise InputError(f"expected a list, not {nested!r}")
