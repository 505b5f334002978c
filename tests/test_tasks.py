import itertools
import re
from fractions import Fraction

import pytest
from conftest import read_jsonl, shared_data

from slotwise import InputError
from slotwise.tasks import Problem, get_task

GAME24, GSM8K, SUDOKU = map(get_task, ["game24", "gsm8k", "sudoku"])


def successors(numbers):
    """Brute force, sharing nothing with the task's solver."""
    for i, j in itertools.permutations(range(len(numbers)), 2):
        a, b, rest = numbers[i], numbers[j], [n for k, n in enumerate(numbers) if k not in (i, j)]
        for value in [a + b, a - b, a * b] + ([Fraction(a) / b] if b else []):
            yield tuple(sorted([*rest, value]))


def reaches_24(numbers):
    return numbers == (24,) or any(map(reaches_24, successors(numbers)))


@pytest.mark.parametrize(
    "puzzle", ["3 3 8 8", "1 1 1 1", "1 5 5 5", "4 4 6 24", "1 2 7 13", "0 0 3 24", "5 5 11 30"]
)
def test_game24_steps_are_all_the_legal_ones_and_rightly_judged(puzzle):
    found = {}
    for earlier, thought, good in GAME24.steps(Problem(puzzle)):
        assert GAME24.legal(puzzle, (*earlier, thought))
        after = GAME24.state(puzzle, (*earlier, thought))
        assert good == reaches_24(after)
        found.setdefault(GAME24.state(puzzle, earlier), set()).add(after)
    assert found
    assert all(afters == set(successors(state)) for state, afters in found.items())


def test_game24_uses_exact_fractions():
    chain = ("8 / 3 = 8/3 (left: 8/3 3 8)", "3 - 8/3 = 1/3 (left: 1/3 8)", "8 / 1/3 = 24 (left: 24)")
    assert list(GAME24.solutions(Problem("3 3 8 8"))) == [chain]
    assert not list(get_task("game24", whole_numbers=True).solutions(Problem("3 3 8 8")))


@pytest.mark.parametrize(
    ("thought", "legal"),
    [
        ("4 + 1 = 5 (left: 6 5 4)", True),
        ("4 * 4 = 16 (left: 1 6 16)", True),
        ("6 * 6 = 36 (left: 1 4 4 36)", False),
        ("4 + 1 = 6 (left: 4 6 6)", False),
        ("4 + 1 = 5 (left: 5 6)", False),
        ("4 / 0 = 1/0 (left: 4 6)", False),
        ("no idea", False),
    ],
)
def test_game24_rule_check(thought, legal):
    assert GAME24.legal("1 4 4 6", (thought,)) == legal


@pytest.mark.parametrize(
    ("output", "correct", "answered"),
    [
        ("Answer: 8 / (3 - 8 / 3) = 24", True, True),
        ("Answer: 8 * 3 = 24", False, True),
        ("8 / (3 - 3) + 8 = 24", False, True),
        ("8 ** 8 ** 3 ** 3", False, False),
        ("(" * 5000, False, False),
        ("8 * 3 = 24 (left: 24)", False, True),
        ("", False, False),
    ],
)
def test_game24_grading(output, correct, answered):
    grade = GAME24.grade(Problem("3 3 8 8"), output)
    assert (grade.correct, grade.answer is not None) == (correct, answered)


def test_game24_splits_are_disjoint_and_cover_the_classic_puzzles():
    splits = {
        split: {p.statement for p in GAME24.problems(split)} for split in ("train", "validation", "test")
    }
    assert sum(map(len, splits.values())) == len(set.union(*splits.values())) == 1362
    wider = {problem.statement for problem in get_task("game24", max_number=14).problems("train")}
    assert wider > splits["train"]
    assert not wider & (splits["test"] | splits["validation"])


def test_game24_published_table_is_split_by_rank():
    path = shared_data("game24/24.csv")
    test = [problem.statement for problem in GAME24.problems("test", path)]
    assert (len(test), test[0], test[-1]) == (100, "4 5 6 10", "4 9 10 13")
    assert len(GAME24.problems("train", path)) == 1162


@pytest.mark.parametrize("name", ["game24", "gsm8k"])
def test_grader_agrees_with_recorded_verdicts(name):
    task = get_task(name)
    rows = [
        row
        for row in read_jsonl(shared_data(f"{name}/graded.jsonl"))
        if not row["note"].startswith("debatable")
    ]
    wrong = [
        row["id"]
        for row in rows
        if task.grade(task.parse_row(row["problem"]), row["output"]).correct != row["correct"]
    ]
    assert rows
    assert wrong == []


@pytest.mark.parametrize(
    ("name", "file"), [("gsm8k", "gsm8k/train.jsonl"), ("sudoku", "sudoku/sudoku_4x4_4.jsonl")]
)
def test_reference_solutions_pass(name, file):
    task = get_task(name)
    for problem in task.read(shared_data(file)):
        (solution,) = task.solutions(problem)
        assert task.grade(problem, "\n".join(solution)).correct
        assert task.finished(problem.statement, solution)
        assert not any(task.finished(problem.statement, solution[:end]) for end in range(1, len(solution)))


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ("3 + 4 = 7\n#### 1,200", "1200"),
        (r"#### Step 1: add 5\nSo \boxed{\$1{,}200.00} in 3 days", "1200.00"),
        ("The answer is -3 after 2 days.", "-3"),
        ("She has 10-4", "4"),
        ("I cannot tell", None),
    ],
)
def test_gsm8k_finds_the_answer(output, answer):
    grade = GSM8K.grade(Problem("?", "#### 1200"), output)
    assert grade == (bool(answer) and float(answer) == 1200, answer)


@pytest.mark.parametrize(("size", "clues"), [(4, 5), (6, 12), (9, 40)])
def test_generated_sudoku_has_its_clues_and_one_solution(size, clues):
    task = get_task("sudoku", size=size, clues=clues)
    for problem in itertools.islice(task.problems("test"), 5):
        assert len(re.findall("[1-9]", problem.statement)) == clues
        assert task.grade(problem, problem.reference).correct
        # No blank takes another digit in any solution.
        for blank, digit in itertools.product(re.finditer("0", problem.statement), "123456789"[:size]):
            if digit != problem.reference[blank.start()]:
                other = problem.statement[: blank.start()] + digit + problem.statement[blank.end() :]
                assert not solvable_sudoku(other)


def solvable_sudoku(statement):
    try:
        return any(SUDOKU.solutions(Problem(statement)))
    except InputError:
        return False


def test_sudoku_splits_are_disjoint():
    task = get_task("sudoku", size=4, clues=12)
    train, test = (
        {p.statement for p in itertools.islice(task.problems(split), 500)} for split in ("train", "test")
    )
    assert len(train) == len(test) == 500
    assert not train & test


@pytest.mark.parametrize(
    ("output", "correct", "answered"),
    [
        ("The 4x4 grid:\n1 2 3 4\n3 4 1 2\n4 1 2 3\n2 3 4 1", True, True),
        ("2134\n3412\n4321\n1243", False, True),  # a valid grid that drops a clue
        ("1234\n3412\n4123\n2314", False, True),
        ("1000\n0002\n4003\n0000", False, True),
        ("1234\n3412", False, False),
    ],
)
def test_sudoku_grading(output, correct, answered):
    grade = SUDOKU.grade(Problem("1000 0002 4003 0000"), output)
    assert (grade.correct, grade.answer is not None) == (correct, answered)


def test_problem_ids_ignore_spelling():
    assert GAME24.problem_id("8, 3, 8, 3") == GAME24.problem_id("3 3 8 8") != GAME24.problem_id("3 3 8 9")
    assert GSM8K.problem_id("Zoe\u0308\u2019s\u00a0pens") == GSM8K.problem_id(" zo\u00eb's pens")
    assert SUDOKU.problem_id("1...\n...2\n4..3\n....") == SUDOKU.problem_id("1000000240030000")
