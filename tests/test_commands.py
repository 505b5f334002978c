import json
import shlex
import subprocess
import sys

import pytest
import yaml
from conftest import ROOT, cli, read_jsonl, write_jsonl
from filelock import FileLock

from slotwise import InputError
from slotwise.inference.report import printable
from slotwise.inference.run_folder import read_evaluations
from slotwise.inference.trials import wilson_interval
from slotwise.recipes.runner import read_recipe, shipped_recipes
from slotwise.train.objectives import Objective

SHRINK = {
    "thoughts": {"limit": 6},
    "sft": {"max_steps": 2, "use_cpu": True},
    "traces": {"limit": 3, "simulations": 4, "only_correct": False, "device": "cpu"},
    "distill": {"num_train_epochs": 1, "device": "cpu"},
    "eval": {"limit": 2, "device": "cpu"},
    "proposals": {"limit": 2, "proposals": 2, "samples": 2, "device": "cpu"},
}


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def write_recipe(path, stages):
    path.write_text(yaml.safe_dump({"stages": stages}, sort_keys=False))
    return path


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipe_runs_in_miniature_and_a_second_run_does_nothing(name, checkpoints, tmp_path, capsys):
    _, stages = read_recipe(name)
    small = {
        stage.name: {"command": stage.command} | stage.settings | SHRINK[stage.command] for stage in stages
    }
    for settings in small.values():
        settings.update({"simulations": 4} if "simulations" in settings else {})
        if "SmolLM2" in settings.get("model_name_or_path", ""):
            settings["model_name_or_path"] = str(checkpoints["autoregressive"])
    recipe, folder = write_recipe(tmp_path / "small.yaml", small), tmp_path / "run folder"

    cli("run", recipe, "--output_dir", folder)

    evaluations = read_evaluations(folder)
    assert list(evaluations) == [stage.name for stage in stages if stage.command == "eval"]
    assert all(summary["problems"] == 2 and summary["forward_tokens"] for summary in evaluations.values())
    capsys.readouterr()
    cli("run", recipe, "--output_dir", folder)
    assert capsys.readouterr().err.count("already finished") == len(stages)


def test_recipe_goes_on_after_a_failure_but_not_with_changed_settings(tmp_path):
    first = {"command": "thoughts", "task": "game24", "limit": 1}
    recipe = write_recipe(tmp_path / "r.yaml", {"a": first, "b": first | {"data": "absent.xls"}})
    with pytest.raises(InputError, match=r"stage b: absent.xls"):
        cli("run", recipe, "--output_dir", tmp_path)
    made = (tmp_path / "a.jsonl").stat().st_mtime_ns

    cli("run", write_recipe(recipe, {"a": first, "b": first}), "--output_dir", tmp_path)

    assert (tmp_path / "a.jsonl").stat().st_mtime_ns == made
    assert read_jsonl(tmp_path / "b.jsonl") == read_jsonl(tmp_path / "a.jsonl")
    with pytest.raises(InputError, match="stage a with another limit"):
        cli("run", write_recipe(recipe, {"a": first | {"limit": 2}}), "--output_dir", tmp_path)
    with FileLock(tmp_path / ".run.lock"), pytest.raises(InputError, match="another `slotwise run`"):
        cli("run", recipe, "--output_dir", tmp_path)


def test_recipe_is_checked_whole_before_any_stage_runs(tmp_path):
    first = {"command": "thoughts", "task": "game24", "limit": 1}
    recipe = write_recipe(tmp_path / "r.yaml", {"a": first, "b": first | {"limmit": 1}})
    with pytest.raises(InputError, match="stage b: unknown setting 'limmit'; did you mean 'limit'"):
        cli("run", recipe, "--output_dir", tmp_path)
    assert not (tmp_path / "a.jsonl").exists()


def test_recipe_resumes_its_own_training_and_no_other(checkpoints, records, tmp_path, monkeypatch):
    tune = {"command": "sft", "model_name_or_path": str(checkpoints["llada"]), "dataset_name": str(records)}
    tune |= {"max_steps": 4, "save_steps": 2, "use_cpu": True}
    recipe, steps, loss = write_recipe(tmp_path / "r.yaml", {"tune": tune}), [], Objective.loss

    def interrupted_once(*args, **kwargs):
        steps.append(1)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return loss(*args, **kwargs)

    monkeypatch.setattr(Objective, "loss", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        cli("run", recipe, "--output_dir", tmp_path)
    cli("run", recipe, "--output_dir", tmp_path)
    assert len(steps) == 3 + 2

    (tmp_path / "stages.json").unlink()
    for _ in range(2):
        with pytest.raises(InputError, match="already holds"):
            cli("run", recipe, "--output_dir", tmp_path)


@pytest.fixture
def evaluate(tmp_path):
    return lambda *flags: cli("eval", "--task", "game24", "--output_dir", tmp_path / "run", *flags)


def test_eval_grades_saves_and_reports_a_command_that_solves_again(evaluate, scratch_model, tmp_path, capsys):
    data = write_jsonl(tmp_path / "puzzles.jsonl", [{"Puzzles": "1 2 3 4"}, {"Puzzles": "8 8 3 3"}])
    flags = [
        "--model_name_or_path",
        scratch_model.card.base_model,
        "--data",
        data,
        "--method",
        "mcts",
        "--simulations",
        4,
    ]

    evaluate(*flags, "--keep_trained_problems")
    evaluate(*flags, "--name", "unseen")

    summaries = json.loads((tmp_path / "run" / "summary.json").read_text())["evaluations"]
    counts = {
        name: (s["accuracy"], s["problems"], s["trained_problems_left_out"]) for name, s in summaries.items()
    }
    assert counts == {"mcts": (0.5, 2, 0), "unseen": (0, 1, 1)}
    rows = read_jsonl(tmp_path / "run" / "mcts.results.jsonl")
    assert [(row["problem"], row["correct"]) for row in rows] == [("1 2 3 4", False), ("3 3 8 8", True)]
    assert rows[1]["steps_valid"]
    with pytest.raises(InputError, match="already has an evaluation called 'mcts'"):
        evaluate(*flags)

    cli("report", tmp_path / "run")
    cli(*shlex.split(capsys.readouterr().out.splitlines()[-1])[1:])
    solved = capsys.readouterr()
    assert solved.out == rows[1]["output"] + "\n"
    assert "[correct, slot order" in solved.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "mtcs"], "did you mean 'mcts'"),
        (
            ["--method", "confidence", "--simulations", 3],
            "simulations is a setting of mcts, not of confidence",
        ),
        (["--method", "think"], "--evaluator"),
        (["--limit", 0], "limit must be at least 1"),
        (["--name", "../up"], "name must be"),
        (["--task_kwargs", "{max_numbre: 3}"], "did you mean 'max_number'"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_looked_for(evaluate, flags, message):
    with pytest.raises(InputError, match=message):
        evaluate("--model_name_or_path", "nowhere", *flags)


def test_a_users_mistake_is_one_line(tmp_path):
    script = ROOT / "data_builders" / "thoughts.py"
    ended = python(
        script, "--task", "gsm8k", "--data", tmp_path / "absent.csv", "--output", tmp_path / "out.jsonl"
    )
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    assert "absent.csv" in line


@pytest.mark.parametrize(
    ("module", "absent"),
    [("cli", ["torch", "transformers"]), ("inference.evaluate", ["trl", "datasets", "slotwise.train"])],
)
def test_imports_stay_light(module, absent):
    loaded = python("-c", f"import sys, slotwise.{module}; print(*sys.modules)").stdout.split()
    assert f"slotwise.{module}" in loaded
    assert not set(absent) & set(loaded)


def test_wilson_interval():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe's (1998) example


def test_model_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\rb\n\tc") == "a\ufffd[2J\ufffdb\n\tc"
