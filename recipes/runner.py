"""`slotwise run`: carry out a recipe's stages, each of which is an ordinary slotwise command."""

import argparse
import gc
import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from slotwise.cli import command
from slotwise.errors import InputError, choose, run_command, unknown
from slotwise.files import Row, read_json, read_yaml, write_json
from slotwise.settings import as_flags

SHIPPED = Path(__file__).resolve().parent
PLACEHOLDER, DATA = "$output_dir", "$data"
# The commands that a stage can be, with where each writes unless the stage says otherwise.
STAGE_OUTPUTS = {
    **{name: {"output": PLACEHOLDER + "/{}.jsonl"} for name in ("thoughts", "sample", "traces")},
    **{name: {"output_dir": PLACEHOLDER + "/{}"} for name in ("sft", "distill")},
    **{name: {"output_dir": PLACEHOLDER, "name": "{}"} for name in ("eval", "proposals")},
}


@dataclass(frozen=True)
class Stage:
    name: str
    command: str
    settings: Row  # with the run folder still a placeholder

    def flags(self, folder: Path) -> list[str]:
        return [flag.replace(PLACEHOLDER, str(folder)) for flag in as_flags(self.settings)]

    def call(self, function: str, flags: list[str]) -> None:
        try:
            getattr(command(self.command), function)(flags)
        except InputError as error:
            raise InputError(f"stage {self.name}: {error}") from error


def shipped_recipes() -> dict[str, Path]:
    return {
        path.relative_to(SHIPPED).with_suffix("").as_posix(): path
        for path in sorted(SHIPPED.glob("*/*.yaml"))
        if path.parent.name != "accelerate"  # configs for `accelerate launch`
    }


def read_recipe(name: str, data: Path | None = None) -> tuple[Path, list[Stage]]:
    """The default run folder and the stages of a recipe file, or of a shipped recipe.

    A setting whose value is `$data` takes `data`, and is left out if there is none.
    """
    path = (
        Path(name)
        if Path(name).is_file()
        else choose("recipe", name.removesuffix(".yaml"), shipped_recipes())
    )
    recipe = read_yaml(path)
    for key in recipe.keys() - {"output_dir", "stages"}:
        raise unknown(f"key in {path}", str(key), ["output_dir", "stages"])
    if not isinstance(recipe.get("stages"), dict) or not recipe["stages"]:
        raise InputError(f"{path} needs `stages`: a mapping of stage names to their settings")
    stages, takes_data = [], False
    for stage, settings in recipe["stages"].items():
        if not isinstance(settings, dict) or "command" not in settings:
            raise InputError(f"{path}: stage {stage!r} needs a `command` and its settings")
        settings = dict(settings)
        outputs = choose(f"command of stage {stage}", kind := str(settings.pop("command")), STAGE_OUTPUTS)
        settings = {key: place.format(stage) for key, place in outputs.items()} | settings
        for key in [key for key, value in settings.items() if value == DATA]:
            takes_data, settings[key] = True, data and str(data.resolve())
        stages.append(Stage(str(stage), kind, settings))
    if data and not (takes_data and data.is_file()):
        raise InputError(
            f"{data} is not a file" if takes_data else f"{path} has no setting of {DATA} to fill"
        )
    return Path(recipe.get("output_dir") or Path("runs", path.stem)), stages


def run_stages(stages: list[Stage], folder: Path) -> None:
    """Skip the stages that `stages.json` lists as finished, and resume the one that was cut short."""
    ledger_path = folder / "stages.json"
    ledger: dict[str, Any] = read_json(ledger_path) if ledger_path.exists() else {}
    finished = {name for name, entry in ledger.items() if "seconds" in entry}
    for stage in stages:  # a mistake in the last stage should not wait for the training before it
        if stage.name in finished:
            _require_same_settings(stage, ledger[stage.name]["settings"], folder)
        else:
            stage.call("read_settings", stage.flags(folder))

    for number, stage in enumerate(stages, 1):
        title = f"[{number}/{len(stages)}] {stage.name}"
        if stage.name in finished:
            print(f"{title}: already finished", file=sys.stderr)
            continue
        flags, entry = stage.flags(folder), {"settings": stage.settings}
        if stage.command == "sft" and ledger.get(stage.name) == entry:
            flags.append("--resume_from_checkpoint=true")
        print(f"\n{title}: {shlex.join(['slotwise', stage.command, *flags])}", file=sys.stderr)

        write_json(ledger_path, ledger | {stage.name: entry})
        start = time.perf_counter()
        try:
            stage.call("main", flags)
        except InputError:
            write_json(ledger_path, ledger)  # it never began, so any checkpoints there are not its own
            raise
        ledger[stage.name] = entry | {"seconds": round(time.perf_counter() - start, 1)}
        write_json(ledger_path, ledger)
        gc.collect()  # a trainer's reference cycles would keep its weights on the GPU


def _require_same_settings(stage: Stage, earlier: Row, folder: Path) -> None:
    differing = [
        key for key in stage.settings.keys() | earlier.keys() if stage.settings.get(key) != earlier.get(key)
    ]
    if differing:
        raise InputError(
            f"{folder} holds stage {stage.name} with another {min(differing)}; choose another --output_dir"
        )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="slotwise run", description="Run every stage of a recipe that has not finished."
    )
    parser.add_argument(
        "recipe", metavar="RECIPE", help=f"a YAML file, or one of {', '.join(shipped_recipes())}"
    )
    parser.add_argument("--output_dir", type=Path, help="the run folder; by default the recipe's")
    parser.add_argument("--data", type=Path, help="the file of problems that the recipe calls $data")
    args = parser.parse_args(argv)
    default_folder, stages = read_recipe(args.recipe, args.data)
    folder = args.output_dir or default_folder
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".run.lock", timeout=0):
            run_stages(stages, folder)
    except Timeout:
        raise InputError(f"another `slotwise run` is using {folder}") from None
    print(f"\nFinished. `slotwise report {shlex.quote(str(folder))}` prints the results.", file=sys.stderr)


if __name__ == "__main__":
    run_command(main)
