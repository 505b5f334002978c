"""GSM8K: grade-school word problems with worked solutions (Cobbe et al., 2021)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from slotwise.errors import InputError
from slotwise.files import Row, read_hub_rows
from slotwise.tasks.base import Grade, Problem, Split, Task, Thoughts, cell

HUB_ID = "openai/gsm8k"
MARK = "####"

_CALCULATOR = re.compile(r"<<[^<>]*>>")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)")
# Ways to announce a result, the most deliberate first.
_ANNOUNCEMENTS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (r"boxed\{(.*)", rf"^{MARK} *(-?\$?\d.*)", r"(?:^A:|answer is|answer:|<answer>)\s*(.*)")
]


@dataclass(frozen=True)
class GSM8K(Task):
    name = "gsm8k"

    def prompt(self, statement: str) -> str:
        return f'{statement}\nWrite one step per line, then "{MARK} " and the number.'

    def finished(self, statement: str, thoughts: Thoughts) -> bool:
        return any(pattern.search(thoughts[-1]) for pattern in _ANNOUNCEMENTS[:2])

    def own_problems(self, split: Split) -> list[Problem]:
        if split == "validation":
            raise InputError("gsm8k has the splits train and test")
        return self.parse_rows(read_hub_rows(HUB_ID, "main", split), HUB_ID)

    def parse_row(self, row: Row) -> Problem:
        problem = Problem(cell(row, "question"), cell(row, "answer"))
        if _final_number(problem.reference) is None:
            raise InputError("'answer' holds no number")
        return problem

    def solutions(self, problem: Problem) -> Iterator[Thoughts]:
        # The calculator marks repeat the sum beside them, and no calculator runs at inference.
        lines = _CALCULATOR.sub("", problem.reference or "").splitlines()
        thoughts = tuple(line.strip() for line in lines if line.strip())
        if not thoughts[-1].startswith(MARK):
            raise InputError(
                f"the solution of {problem.statement[:60]!r} does not end in a line '{MARK} <number>'"
            )
        yield thoughts

    def grade(self, problem: Problem, output: str) -> Grade:
        answer = _final_number(output)
        if answer is None:
            return Grade(False, None)
        return Grade(answer == _final_number(problem.reference), str(answer))


def _final_number(text: str | None) -> Decimal | None:
    """The number last announced as the result, or else the last number in the text."""
    text = re.sub(r"\{,\}|,\\!", ",", text or "").replace("\\$", "$")
    announced = (
        _NUMBER.findall(rest) for pattern in _ANNOUNCEMENTS for rest in reversed(pattern.findall(text))
    )
    numbers = next(filter(None, announced), _NUMBER.findall(text)[-1:])
    return Decimal(re.sub(r"[$,]", "", numbers[0])) if numbers else None
