"""Time and memory of the record builders and the graders.

    python benchmarks/tasks.py [FOLDER]

FOLDER may hold gsm8k/train.jsonl, and TASK/graded.jsonl with rows for `slotwise grade`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from slotwise.files import read_rows, write_rows
from slotwise.tasks import TASKS

GENERATED = [
    ("game24", "--task_kwargs", "{max_number: 30}"),
    ("trip_planning", "--limit", "2000"),
    ("trip_planning",),
    ("sudoku", "--limit", "2000"),
    ("sudoku",),
]


def measure(case: str, *words: object) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "slotwise", *map(str, words)]
    with subprocess.Popen(
        command,
        env=os.environ | {"TQDM_DISABLE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout
        said = next((line for line in process.stdout.readlines() if not line.startswith("{")), "")
        usage = os.wait4(process.pid, 0)[2]
    figures = {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mib": usage.ru_maxrss // 1024,
    }
    print(json.dumps({"case": case, **figures, "said": said.partition(" to /")[0].strip()}), flush=True)


def main(folder: Path | None, scratch: Path) -> None:
    build = ["thoughts", "--output", scratch / "records.jsonl", "--task"]
    for flags in GENERATED:
        measure(f"thoughts {' '.join(flags)}", *build, *flags)
    if folder is None:
        return
    rows = read_rows(folder / "gsm8k" / "train.jsonl")
    for copies in (1, 10):
        numbered = (row | {"question": f"{n}. {row['question']}"} for n in range(copies) for row in rows)
        write_rows(scratch / "gsm8k.jsonl", numbered)
        measure(f"thoughts gsm8k x{copies}", *build, "gsm8k", "--data", scratch / "gsm8k.jsonl")
    for name in TASKS:
        if (outputs := folder / name / "graded.jsonl").exists():
            measure(f"grade {name}", "grade", "--task", name, outputs)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else None, Path(scratch))
