import datasets
import pytest
from conftest import character_tokenizer, cli, read_jsonl, write_jsonl
from trl import apply_chat_template

from slotwise import InputError
from slotwise.tasks import Problem, get_task
from slotwise.train.records import load_records

WORD_PROBLEM = {
    "question": "Ann has 2 pens and buys 3. How many?",
    "answer": "She has 2+3 = <<2+3=5>>5 pens.\n#### 5",
}


@pytest.fixture
def build(tmp_path):
    def build(task, *flags):
        cli("thoughts", "--task", task, "--output", tmp_path / "out.jsonl", *flags)
        return read_jsonl(tmp_path / "out.jsonl")

    return build


def targets(rows):
    return [row["completion"][0]["content"] for row in rows]


def test_gsm8k_solution_becomes_one_record_per_line(build, tmp_path):
    rows = build("gsm8k", "--data", write_jsonl(tmp_path / "in.jsonl", [WORD_PROBLEM, WORD_PROBLEM]))
    assert targets(rows) == ["She has 2+3 = 5 pens.", "#### 5"]
    assert [(row["step"], row["thoughts"]) for row in rows] == [(0, []), (1, ["She has 2+3 = 5 pens."])]
    assert {row["problem"] for row in rows} == {WORD_PROBLEM["question"]}


def test_game24_chains_of_records_end_in_solutions(build):
    rows, task = build("game24", "--limit", 10), get_task("game24")
    histories = {(row["problem"], *row["thoughts"]) for row in rows}
    for row, target in zip(rows, targets(rows), strict=True):
        chain = [*row["thoughts"], target]
        assert (row["problem"], *chain) in histories or task.grade(
            Problem(row["problem"]), "\n".join(chain)
        ).correct
    assert len({row["problem_id"] for row in rows}) == 10


def test_other_kinds_of_record(build):
    assert len(build("game24", "--limit", 2, "--any_move")) > len(build("game24", "--limit", 2))
    verdicts = build("game24", "--limit", 2, "--unit", "verdict")
    labels = {
        row["prompt"][0]["content"].rpartition(": ")[2]: row["completion"][0]["content"] for row in verdicts
    }
    assert len(labels) == len(verdicts)
    assert {numbers for numbers, label in labels.items() if label == "Yes" and " " not in numbers} == {"24"}
    (answer,) = build("sudoku", "--limit", 1)
    assert get_task("sudoku").grade(Problem(answer["problem"]), *targets([answer])).correct


def test_excluded_problems_are_matched_whatever_their_spelling(build, tmp_path):
    (tmp_path / "in.csv").write_bytes(b"\xef\xbb\xbfPUZZLES;Note\r\n3 3 8 8;a\r\n ;\r\n1 5 5 5;b,c\r\n")
    exclude = write_jsonl(tmp_path / "test.jsonl", [{"Puzzles": "8 3 8 3"}])
    assert {
        row["problem"] for row in build("game24", "--data", tmp_path / "in.csv", "--exclude", exclude)
    } == {"1 5 5 5"}


@pytest.mark.parametrize(("suffix", "kind"), [("jsonl", "json"), ("parquet", "parquet")])
def test_datasets_and_trl_read_records_as_they_are(tmp_path, suffix, kind):
    path = tmp_path / f"records.{suffix}"
    cli("thoughts", "--task", "game24", "--limit", 3, "--output", path)
    rows = datasets.load_dataset(kind, data_files=str(path), split="train", cache_dir=tmp_path / "cache")
    row = next(row for row in rows if row["step"] == 2)
    rendered = apply_chat_template(row, character_tokenizer(240, {}, "<|im_end|>"))
    assert all(thought in rendered["prompt"] for thought in row["thoughts"])
    assert row["completion"][0]["content"] in rendered["completion"]
    assert [record.thoughts for record in load_records(str(path))] == list(rows["thoughts"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"Puzzles": "1 2 3 4"}\n{"Puzzles": "1 2 3"}', r"in.jsonl, row 2: .*four whole numbers"),
        ('{"numbers": "1 2 3 4"}', "no value under 'Puzzles'"),
        ('{"Puzzles": "1 2 3 4"}\n{"Puzz', "line 2 is not valid JSON"),
        ('{"Puzzles": "1 1 1 1"}', "no records"),
        ("", "one or more rows"),
    ],
)
def test_bad_input_is_named_and_leaves_the_old_output(build, tmp_path, content, message):
    earlier = build("game24", "--limit", 1)
    (tmp_path / "in.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        build("game24", "--data", tmp_path / "in.jsonl")
    assert read_jsonl(tmp_path / "out.jsonl") == earlier
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_input_is_never_overwritten(build, tmp_path):
    with pytest.raises(InputError, match="overwrite"):
        build("gsm8k", "--data", write_jsonl(tmp_path / "out.jsonl", [WORD_PROBLEM]))
