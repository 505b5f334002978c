"""Compare `steps` attention with `full`, at equal updates and at equal CPU time.

    python benchmarks/attention.py small RECORDS [llada|dream] [SEED]     # Game of 24, from scratch
    python benchmarks/attention.py smollm2 RECORDS [dream] [SEED]         # GSM8K, with LoRA

It prints one JSON line per run. An update has about as many records under either attention, and the
validation records and their noise are the same.
"""

import json
import sys
import tempfile
import time
from typing import Any

import slotwise
from slotwise.settings import as_flags
from slotwise.tasks import get_task
from slotwise.train.sft import prepare, read_settings

CASES: dict[str, dict[str, Any]] = {
    "small": {
        "from_scratch": True,
        "model_init_kwargs": {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2},
        "use_muon": True,
        "learning_rate": 4e-3,
        "adam_beta2": 0.99,
        "per_device_train_batch_size": 128,
        "max_steps": 1200,
    },
    "smollm2": {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "width": 40,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 8,
        "max_steps": 70,
        "eval_fraction": 0.003,
    },
}
SHARED = {"warmup_steps": 0.05, "eval_strategy": "steps", "eval_steps": 10**9, "logging_strategy": "no"}


def new_trainer(settings: dict[str, Any], folder: str) -> Any:
    return prepare(*read_settings(as_flags(settings | {"output_dir": folder, "save_strategy": "no"})))


def sampled_chains(model: slotwise.Model) -> dict[str, float]:
    """Four chains for each validation puzzle, with no evaluator and no rule check."""
    task = get_task("game24")
    problems = list(task.own_problems("validation"))
    statements, solved, legal, tokens = [problem.statement for problem in problems], [], [], 0
    for seed in range(4):
        method = slotwise.Denoise(temperature=1.0, order="left_to_right", seed=seed)
        for problem, result in zip(problems, slotwise.generate(model, statements, method), strict=True):
            chain = tuple(result.thoughts)
            legal += [n < len(chain) and task.legal(problem.statement, chain[: n + 1]) for n in range(3)]
            solved.append(task.grade(problem, result.text).correct)
            tokens += result.forward_tokens
    return {"legal": sum(legal) / len(legal), "solved": sum(solved) / len(solved), "forward_tokens": tokens}


def measure(name: str, settings: dict[str, Any], folder: str) -> float:
    """Train, print the figures, and return the CPU seconds of training."""
    trainer = new_trainer(settings, folder)
    trainer.args.eval_strategy = "no"  # it served to hold problems out
    start = time.process_time()
    trainer.train()
    seconds = time.process_time() - start
    figures = {"updates": settings["max_steps"], "rows": settings["per_device_train_batch_size"]}
    figures |= {"cpu_seconds": round(seconds), "loss": trainer.evaluate()["eval_loss"]}
    if trainer.tuned.card.task == "game24":
        figures |= sampled_chains(trainer.tuned)
    print(
        json.dumps({"run": name, "family": settings["family"], "seed": settings["seed"]} | figures),
        flush=True,
    )
    return seconds


def main(case: str, records: str, family: str = "dream", seed: str = "0") -> None:
    full = CASES[case] | SHARED | {"dataset_name": records, "family": family, "seed": int(seed)}
    steps = full | {"attention": "steps"}
    with tempfile.TemporaryDirectory() as folder:
        rows = new_trainer(steps, folder).plan.training
        per_row = sum(map(len, rows)) / len(rows)
        print(json.dumps({"records_per_row": round(per_row, 2)}))
        steps["per_device_train_batch_size"] = round(full["per_device_train_batch_size"] / per_row)
        speed_up = measure("full", full, folder) / measure("steps, equal updates", steps, folder)
        measure("steps, equal time", steps | {"max_steps": round(speed_up * steps["max_steps"])}, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
