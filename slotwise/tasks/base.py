"""What every task provides.

Inference is handed a problem's statement alone, and calls only the methods that take a statement.
Methods that take a `Problem` may use its reference answer or a solver.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from slotwise.errors import InputError
from slotwise.files import Row, digest, read_rows
from slotwise.models.card import Unit

Split = Literal["train", "validation", "test"]
Thoughts = tuple[str, ...]

YES, NO = "Yes", "No"  # an evaluator's replies to `Task.question`
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


class Problem(NamedTuple):
    statement: str
    reference: str | None = None  # a solution, where the data has one


class Step(NamedTuple):
    earlier: Thoughts
    thought: str
    good: bool = True  # a solution can still be reached after it


class Grade(NamedTuple):
    correct: bool
    answer: str | None  # None when the output holds no answer


@dataclass(frozen=True)
class Task:
    """A free question, with no data and no grader. A subclass's fields are its `task_kwargs`."""

    name: ClassVar[str] = "question"
    unit: ClassVar[Unit] = "thought"  # of its records, unless another is asked for
    max_thoughts: ClassVar[int] = 16
    lists_moves: ClassVar[bool] = False  # whether `steps` also gives those that lead nowhere
    graded_by_rules: ClassVar[bool] = False  # whether `grade` works without a reference

    # Inference

    def normalise(self, statement: str) -> str:
        """The statement in its usual spelling; an `InputError` if it is not one of this task."""
        if not statement.strip():
            raise InputError("the problem is empty")
        return statement.strip()

    def problem_id(self, statement: str) -> str:
        """The same for every spelling of a problem."""
        text = unicodedata.normalize("NFKC", self.normalise(statement)).translate(_PLAIN_PUNCTUATION)
        return digest(" ".join(text.casefold().split()))

    def prompt(self, statement: str) -> str:
        return statement

    def finished(self, statement: str, thoughts: Thoughts) -> bool:
        return bool(re.search(r"####|\\boxed|answer(?: is|:)", thoughts[-1], re.IGNORECASE))

    def legal(self, statement: str, thoughts: Thoughts) -> bool:
        """Whether the last thought obeys the rules. It says nothing about where the thought leads."""
        return True

    def state(self, statement: str, thoughts: Thoughts) -> object:
        """Chains with equal states have the same future, so search keeps one of them."""
        return thoughts

    def question(self, statement: str, thoughts: Thoughts) -> str:
        """What an evaluator is asked about a chain."""
        steps = "\n".join(thoughts)
        return (
            f"Problem: {statement}\n\nSteps so far:\n{steps}\n\n"
            f"Are these steps correct, and do they lead towards a solution? Reply {YES} or {NO}."
        )

    # Data

    def problems(self, split: Split, data: Path | None = None) -> Iterable[Problem]:
        return self.read(data) if data else self.own_problems(split)

    def read(self, path: Path) -> list[Problem]:
        """Every problem in a file."""
        return self.parse_rows(read_rows(path), path)

    def parse_rows(self, rows: Sequence[Row], source: object) -> list[Problem]:
        problems = []
        for number, row in enumerate(rows, 1):
            try:
                problems.append(self.parse_row(row))
            except InputError as error:
                raise InputError(f"{source}, row {number}: {error}") from None
        return problems

    def own_problems(self, split: Split) -> Iterable[Problem]:
        raise NotImplementedError

    def parse_row(self, row: Row) -> Problem:
        raise NotImplementedError

    def solutions(self, problem: Problem) -> Iterator[Thoughts]:
        """Each known solution, split into thoughts."""
        raise NotImplementedError

    def steps(self, problem: Problem) -> Iterator[Step]:
        for solution in self.solutions(problem):
            for index, thought in enumerate(solution):
                yield Step(solution[:index], thought)

    def grade(self, problem: Problem, output: str) -> Grade:
        raise NotImplementedError


def find_cell(row: Row, *names: str) -> str | None:
    """The text under the first of these column names that has any, whatever the header's case."""
    cells = {str(column).strip().casefold(): value for column, value in row.items() if value is not None}
    return next((text for name in names if (text := str(cells.get(name.casefold(), "")).strip())), None)


def cell(row: Row, *names: str) -> str:
    if (text := find_cell(row, *names)) is None:
        raise InputError(f"no value under {' or '.join(map(repr, names))}; the columns are {list(row)}")
    return text


def split_of(problem_id: str) -> Split:
    """A generated problem's split. It follows from the problem alone, so no seed or option can leak one."""
    bucket = int(problem_id, 16) % 10
    return "test" if bucket == 0 else "validation" if bucket == 1 else "train"
