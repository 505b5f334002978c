import os
import shutil
import subprocess
import sys
import zipfile

from conftest import ROOT
from test_recipes import miniature


def test_a_wheel_runs_beside_a_users_own_train_and_inference(checkpoints, tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "tests", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir() if not path.suffix] == ["slotwise"]
    (home := tmp_path / "home").mkdir()
    for name in ("train.py", "inference.py", "recipes.py"):
        (home / name).write_text("raise SystemExit('the user\\'s own file was imported')")

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
        ended = subprocess.run(
            [sys.executable, *words], cwd=home, env=environment, capture_output=True, text=True
        )
        assert not ended.returncode, ended.stderr
        return ended.stdout

    where = python("-c", "import slotwise.recipes.recipe as recipe; print(recipe.SHIPPED)")
    assert where.startswith(str(tmp_path / "site"))
    python(
        "-m", "slotwise", "run", "sudoku/demo", "--set", *miniature("sudoku/demo", checkpoints, None, home)
    )
    assert (home / "runs" / "demo" / "sudoku" / "report.html").exists()
    flags = f"--model_name_or_path {checkpoints['dream']} --dataset_name runs/demo/sudoku/answers.jsonl"
    python(
        *f"-m accelerate.commands.launch -m slotwise.train.sft {flags} --max_steps 1 --output_dir out".split()
    )
    assert (home / "out" / "slotwise.json").exists()
