import json
import re
import shlex

import pytest
import yaml
from conftest import ROOT, cli, read_jsonl, targets, write_jsonl

from slotwise import InputError
from slotwise.tasks import get_task, load_task

PAGE = (ROOT / "docs" / "own-tasks.md").read_text()


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """The files of the manual's page, in the working directory."""
    monkeypatch.chdir(tmp_path)
    for name, content in re.findall(r"^```\w+ (\S+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
        (tmp_path / name).write_text(content)


def test_the_manuals_commands_print_what_it_shows(examples, capsys):
    commands = re.findall(r"^\$ slotwise (.*)\n(.*)", PAGE, re.MULTILINE)
    assert len(commands) == 4
    for command, shown in commands:
        cli(*shlex.split(command))
        assert shown in "".join(capsys.readouterr()).splitlines()


@pytest.mark.parametrize("task", ["shop.yaml", "digits.py"])
def test_an_own_task_goes_through_training_and_inference(examples, checkpoints, tmp_path, task):
    cli("thoughts", "--task", task, "--limit", 2, "--output", "records.jsonl")
    tune = ["--dataset_name", "records.jsonl", "--output_dir", "adapter", "--max_steps", 1, "--use_cpu"]
    cli("sft", "--model_name_or_path", checkpoints["llada"], *tune)
    flags = ["--adapter", "adapter", "--max_thoughts", 1, "--device", "cpu"]

    cli("eval", "--task", tmp_path / task, "--limit", 1, "--output_dir", "run", *flags)

    (summary,) = json.loads((tmp_path / "run" / "summary.json").read_text())["evaluations"].values()
    (row,) = read_jsonl(tmp_path / "run" / "denoise.results.jsonl")
    cli("solve", *summary["solve_flags"], row["problem"])
    with pytest.raises(InputError, match=f"the task {task} is defined in a file"):  # a card runs no file
        cli("solve", *flags, row["problem"])


@pytest.fixture
def table(tmp_path):
    def table(rows, **described):
        write_jsonl(tmp_path / "rows.jsonl", rows)
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"data": {"train": "rows.jsonl"}} | described))
        return tmp_path / "mine.yaml"

    return table


@pytest.mark.parametrize(
    ("described", "row", "chain", "right", "wrong"),
    [
        ({"answer_type": "number"}, {"answer": 0}, ["The answer is 0."], "#### 0.0", "#### 10"),
        ({"answer_type": "number"}, {"answer": 1e-5}, ["The answer is 0.00001."], "1/100000", "#### 1"),
        (
            {"answer_type": "number", "steps": "how"},
            {"answer": "1,200", "how": ["Add", "The answer is 1200"]},
            ["Add", "The answer is 1200"],
            "It is 1200.",
            "It is 200.",
        ),
        (
            {"answer_type": "math"},
            {"answer": r"$\frac12$"},
            [r"The answer is $\boxed{\frac12}$."],
            r"\boxed{0.5}",
            r"\boxed{2}",
        ),
        (
            {"answer_type": "text", "steps": "how"},
            {"answer": "St. Ives", "how": "Go west. Stop."},
            ["Go west.", "Stop.", "The answer is St. Ives."],
            "**Answer:** st. ives",
            "The answer is not St. Ives.",
        ),
        (
            {"answer_type": "choice", "choices": ["x", "y", "z"]},
            {"answer": "Cold", "x": "hot", "y": "cold", "z": ""},
            ["The answer is B."],
            "The answer is cold.",
            "The answer is A.",
        ),
        ({"answer_type": "choice"}, {"answer": "b", "choices": [7, 8]}, ["The answer is B."], "B", "A"),
    ],
)
def test_answer_types(table, build, described, row, chain, right, wrong):
    path = table([{"question": "What?"} | row], **described)
    assert targets(build(path)) == chain
    task = load_task(path)
    (problem,) = task.problems("train")
    assert [task.grade(problem, output).correct for output in (chain[-1], right, wrong)] == [
        True,
        True,
        False,
    ]
    assert task.finished(problem.statement, tuple(chain))


def test_a_tables_test_questions_stay_out_of_its_records(table, build, tmp_path):
    rows = [{"question": f"What is {number}?", "answer": number} for number in range(100)]
    task = load_task(path := table(rows, data="rows.jsonl", answer_type="number", instruction="Say."))
    tested = {problem.statement for problem in task.problems("test")}
    assert 3 < len(tested) < 20
    for flags, count in (
        ([], len(list(task.problems("train")))),
        (["--data", tmp_path / "rows.jsonl"], 100 - len(tested)),
    ):
        records = build(path, *flags)
        assert len(records) == count
        assert not tested & {row["problem"] for row in records}
    assert records[0]["prompt"][0]["content"].endswith("?\nSay.")
    with pytest.raises(InputError, match="overwrite"):
        build(path, "--output", tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("described", "answer", "message"),
    [
        ({"answer_type": "numbre"}, 1, "did you mean 'number'"),
        ({}, 1, "needs an answer_type"),
        ({"answer_type": "text", "qestion": "Q"}, 1, "did you mean 'question'"),
        ({"answer_type": "text", "answer": True}, 1, "answer must be text"),
        ({"answer_type": "text", "steps": "Workings"}, 1, "no value under 'Workings'"),
        ({"answer_type": "text", "data": {"tarin": "rows.jsonl"}}, 1, "did you mean 'train'"),
        ({"answer_type": "number"}, "1,5", "row 1: the answer '1,5' is not a number"),
        (
            {"answer_type": "choice"},
            "A",
            "row 1: .*exactly one",
        ),  # the first option's letter, the second's text
    ],
)
def test_mistakes_in_a_table_are_named(table, build, described, answer, message):
    with pytest.raises(InputError, match=message):
        build(table([{"question": "?", "answer": answer, "choices": ["B", "A"]}], **described))


def test_a_table_too_small_to_have_test_questions_is_refused(table, tmp_path):
    path = table([{"question": "What?", "answer": 1}], data="rows.jsonl", answer_type="number")
    with pytest.raises(InputError, match="has no test problems"):
        cli("eval", "--task", path, "--model_name_or_path", "nowhere", "--output_dir", tmp_path)


def test_python_task_has_options_and_must_be_whole(tmp_path):
    path, start = tmp_path / "mine.py", "import dataclasses\nfrom slotwise.tasks import Task\n"
    path.write_text(
        f"from __future__ import annotations\n{start}@dataclasses.dataclass(frozen=True)\n"
        "class Mine(Task):\n    size: int = 1\n    def grade(self, problem, output): pass"
    )
    assert load_task(path, size=3).size == 3
    with pytest.raises(InputError, match="defined in a file"):
        get_task(str(path))
    for rest, message in (("", "one subclass"), ("class Mine(Task): pass", "needs a method grade")):
        path.write_text(start + rest)
        with pytest.raises(InputError, match=message):
            load_task(path)
