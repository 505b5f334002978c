"""Game of 24: combine four numbers with + - * / to make 24. All arithmetic is exact."""

import ast
import itertools
import operator
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from slotwise.errors import InputError, require_at_least
from slotwise.files import Row, read_rows
from slotwise.tasks.base import (
    NO,
    YES,
    Grade,
    Problem,
    Split,
    Step,
    Task,
    Thoughts,
    cell,
    find_cell,
    split_of,
)

Number = int | Fraction  # whole values are ints, which are many times faster
Numbers = tuple[Number, ...]  # ascending

TARGET = 24
CARDS = 13  # the classic game's highest number
# The ranks that Tree of Thoughts tests on in its table of 1,362 puzzles, and the hundred before them.
HELD_OUT_RANKS: dict[Split, range] = {"validation": range(801, 901), "test": range(901, 1001)}

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}
_NUMBER = r"-?\d{1,12}(?:/[1-9]\d{0,11})?"
_THOUGHT = re.compile(
    rf"({_NUMBER}) +([-+*/]) +({_NUMBER}) *= *({_NUMBER}) *\(left: *({_NUMBER}(?:,? +{_NUMBER})*) *\)"
)
_LONGEST_EXPRESSION = 200


class Move(NamedTuple):
    a: Number
    sign: str
    b: Number
    result: Number
    left: Numbers

    def __str__(self) -> str:
        return f"{self.a} {self.sign} {self.b} = {self.result} (left: {_spell(self.left)})"

    @classmethod
    def parse(cls, thought: str) -> "Move | None":
        if not (match := _THOUGHT.fullmatch(thought.strip())):
            return None
        a, sign, b, result, left = match.groups()
        numbers = tuple(sorted(map(_number, left.replace(",", " ").split())))
        return cls(_number(a), sign, _number(b), _number(result), numbers)

    def follows(self, numbers: Numbers) -> bool:
        """Whether it uses two of these numbers, computes rightly, and lists what is left."""
        used, held = Counter([self.a, self.b]), Counter(numbers)
        right = _apply(self.a, self.sign, self.b) == self.result
        return right and used <= held and held - used + Counter([self.result]) == Counter(self.left)


@dataclass(frozen=True)
class Game24(Task):
    name = "game24"
    max_thoughts = 3
    lists_moves = True
    graded_by_rules = True

    max_number: int = CARDS  # of generated training puzzles; held-out ones are always classic
    whole_numbers: bool = False  # leave out steps to fractions and negative numbers

    def __post_init__(self) -> None:
        require_at_least(1, self, "max_number")

    def normalise(self, statement: str) -> str:
        return _spell(_puzzle(statement))

    def prompt(self, statement: str) -> str:
        return (
            "Make twenty-four with + - * / and each number once. Write one step per line, "
            f'as "a + b = c (left: the remaining numbers)". Numbers: {statement}'
        )

    def finished(self, statement: str, thoughts: Thoughts) -> bool:
        return len(thoughts) >= self.max_thoughts

    def legal(self, statement: str, thoughts: Thoughts) -> bool:
        move, numbers = Move.parse(thoughts[-1]), _claimed(statement, thoughts[:-1])
        return move is not None and numbers is not None and move.follows(numbers)

    def state(self, statement: str, thoughts: Thoughts) -> object:
        return _claimed(statement, thoughts) or thoughts

    def question(self, statement: str, thoughts: Thoughts) -> str:
        if (numbers := _claimed(statement, thoughts)) is None:
            return super().question(self.prompt(statement), thoughts)
        return (
            f"Can + - * / make twenty-four, using each number once? Reply {YES} or {NO}. "
            f"Numbers: {_spell(numbers)}"
        )

    def problems(self, split: Split, data: Path | None = None) -> Iterable[Problem]:
        if data is None:
            return self.own_problems(split)
        rows = read_rows(data)
        problems = self.parse_rows(rows, data)
        ranks = [find_cell(row, "Rank") for row in rows]
        splits = {str(rank): name for name, held_out in HELD_OUT_RANKS.items() for rank in held_out}
        if not splits.keys() <= set(ranks):  # not the published table
            return problems
        return [
            p for p, rank in zip(problems, ranks, strict=True) if splits.get(rank or "", "train") == split
        ]

    def own_problems(self, split: Split) -> Iterator[Problem]:
        highest = self.max_number if split == "train" else CARDS
        puzzles = list(itertools.combinations_with_replacement(range(1, highest + 1), 4))
        random.Random(0).shuffle(puzzles)  # so that a limit takes a fair sample
        for numbers in puzzles:
            statement = _spell(numbers)
            own = split_of(self.problem_id(statement)) if numbers[-1] <= CARDS else "train"
            if own == split and _solvable(numbers, whole=False):
                yield Problem(statement)

    def parse_row(self, row: Row) -> Problem:
        return Problem(self.normalise(cell(row, "Puzzles", "puzzle", "problem")))

    def solutions(self, problem: Problem) -> Iterator[Thoughts]:
        for earlier, thought, good in self.steps(problem):
            if good and len(earlier) == self.max_thoughts - 1:
                yield (*earlier, thought)

    def steps(self, problem: Problem) -> Iterator[Step]:
        """Every legal step from every chain that can still reach 24."""

        def explore(numbers: Numbers, earlier: Thoughts) -> Iterator[Step]:
            for thought, left, good in _judged_moves(numbers, self.whole_numbers):
                yield Step(earlier, thought, good)
                if good:
                    yield from explore(left, (*earlier, thought))

        return explore(_puzzle(problem.statement), ())

    def grade(self, problem: Problem, output: str) -> Grade:
        """A closing expression decides if there is one; otherwise the chain of steps does."""
        lines = [line.strip() for line in output.splitlines() if line.strip()]
        if lines and not Move.parse(lines[-1]):
            expression = lines[-1].rpartition(":")[2].partition("=")[0].strip()
            if evaluated := _evaluate(expression):
                return Grade(evaluated == (TARGET, _puzzle(problem.statement)), expression)
        chain = tuple(line for line in lines if Move.parse(line))
        if not chain:
            return Grade(False, None)
        legal = all(self.legal(problem.statement, chain[: end + 1]) for end in range(len(chain)))
        return Grade(legal and _claimed(problem.statement, chain) == (TARGET,), "\n".join(chain))


def _spell(numbers: Numbers) -> str:
    return " ".join(map(str, numbers))


def _simplify(value: Number) -> Number:
    return value.numerator if value.denominator == 1 else value


def _number(text: str) -> Number:
    return _simplify(Fraction(text)) if "/" in text else int(text)


def _puzzle(statement: str) -> Numbers:
    words = statement.replace(",", " ").split()
    if len(words) != 4 or not all(re.fullmatch(r"\d{1,3}", word) for word in words):
        raise InputError(
            f"a Game of 24 puzzle is four whole numbers below 1000, such as '3 3 8 8', not {statement!r}"
        )
    return tuple(sorted(map(int, words)))


def _claimed(statement: str, thoughts: Thoughts) -> Numbers | None:
    """The numbers that a chain says are left."""
    if not thoughts:
        return _puzzle(statement)
    move = Move.parse(thoughts[-1])
    return move.left if move else None


def _apply(a: Number, sign: str, b: Number) -> Number | None:
    return None if sign == "/" and b == 0 else _simplify(_OPERATORS[sign](a, b))


def _evaluate(expression: str) -> tuple[Number | None, Numbers] | None:
    """An expression's value and the numbers that it uses; None unless it is + - * / on whole numbers."""
    signs = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}

    def walk(node: ast.expr) -> tuple[Number | None, Numbers]:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return node.value, (node.value,)
        if not isinstance(node, ast.BinOp) or type(node.op) not in signs:
            raise SyntaxError
        (a, in_a), (b, in_b) = walk(node.left), walk(node.right)
        return None if a is None or b is None else _apply(a, signs[type(node.op)], b), tuple(
            sorted(in_a + in_b)
        )

    if len(expression) > _LONGEST_EXPRESSION or not re.fullmatch(r"[-+*/()\d ]+", expression):
        return None
    try:
        value, numbers = walk(ast.parse(expression, mode="eval").body)
    except SyntaxError:
        return None
    return (value, numbers) if len(numbers) > 1 else None


# The solver. Only the record builders and the choice of generated puzzles use it.


@lru_cache(maxsize=2**17)
def _sums(low: Number, high: Number, whole: bool) -> list[tuple[Number, str, Number, Number]]:
    """The distinct `a sign b = result` of two numbers. Sums and products put the higher one first."""
    forms = [(high, sign, low) for sign in _OPERATORS] + (
        [(low, "-", high), (low, "/", high)] if low != high else []
    )
    return [
        (a, sign, b, result)
        for a, sign, b in forms
        if (result := _apply(a, sign, b)) is not None
        and not (whole and (result < 0 or result.denominator > 1))
    ]


@lru_cache(maxsize=2**17)
def _results(low: Number, high: Number, whole: bool) -> frozenset[Number]:
    return frozenset(result for *_, result in _sums(low, high, whole))


@lru_cache(maxsize=2**14)
def _partners(number: Number) -> frozenset[Number]:
    """What makes 24 together with this number: every operation is undone by another."""
    candidates = _results(min(number, TARGET), max(number, TARGET), False)
    return candidates if number else candidates - {0}


def _moves(numbers: Numbers, whole: bool) -> Iterator[Move]:
    for low, high in dict.fromkeys(itertools.combinations(numbers, 2)):
        rest = list(numbers)
        rest.remove(low)
        rest.remove(high)
        for a, sign, b, result in _sums(low, high, whole):
            yield Move(a, sign, b, result, tuple(sorted([*rest, result])))


def _solvable(numbers: Numbers, whole: bool) -> bool:
    match numbers:
        case (a,):
            return a == TARGET
        case (a, b):
            return b in _partners(a)
        case (a, b, c):
            orders = ((a, b, c), (a, c, b), (b, c, a))
            return any(not _results(x, y, whole).isdisjoint(_partners(z)) for x, y, z in orders)
    return any(_solvable(move.left, whole) for move in _moves(numbers, whole))


@lru_cache(maxsize=2**14)
def _judged_moves(numbers: Numbers, whole: bool) -> list[tuple[str, Numbers, bool]]:
    moves = _moves(numbers, whole) if len(numbers) > 1 else ()
    return [(str(move), move.left, _solvable(move.left, whole)) for move in moves]
