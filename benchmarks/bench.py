"""`make bench`: time slotwise beside its peers, on this machine's CPU, and write runs/bench.json.

A ratio above 1 means that slotwise is ahead. docs/performance.md gives the method.
"""

import argparse
import os
import platform
from pathlib import Path
from tempfile import TemporaryDirectory

import against_peers
import growth
import search
import torch
from setting import Setting
from transformers.utils import logging

from slotwise.files import write_json
from slotwise.settings import library_versions

GROUPS = {
    "sft": against_peers.training,
    "propose": against_peers.proposing,
    "infill": against_peers.infilling,
    "mcts": search.against_reference,
    "prior": search.prior,
    "growth": growth.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dllm_python", help="an interpreter that can import dllm")
    add("--refusion_python", help="an interpreter that can import the generate.py of ReFusion's repository")
    add(
        "--data", type=Path, default=Path("../shared/data"), help="gsm8k/, trip_planning/ and the other tasks"
    )
    add("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    add("--output", type=Path, default=Path("runs/bench.json"))
    args = parser.parse_args()
    os.environ |= {
        "CUDA_VISIBLE_DEVICES": "",
        "TQDM_DISABLE": "1",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    logging.disable_progress_bar()
    machine = {"machine": platform.machine(), "simd": torch.backends.cpu.get_cpu_capability()}
    machine |= {"threads": torch.get_num_threads(), "versions": library_versions()}

    rows = []
    with TemporaryDirectory() as scratch:
        setting = Setting(
            Path(scratch), args.data, {"dllm": args.dllm_python, "ReFusion": args.refusion_python}
        )
        for row in (row for name in args.only for row in GROUPS[name](setting)):
            write_json(args.output, rows := [*rows, row | machine])
            outcome = f"left out: {row['left_out']}" if "left_out" in row else f"{row['ratio']:.2f}x"
            target = f" (target {row['target']:g}x)" if row["target"] else ""
            print(
                f"{row['case']:26}{row.get('input', ''):18}{outcome}{target} against {row['baseline']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
