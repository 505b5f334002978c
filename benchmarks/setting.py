"""What the benchmarks share: models of SmolLM2-135M's shape with random weights, real prompts, and rows."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import slotwise
from slotwise.files import Row, read_json, write_json
from slotwise.models.families import FAMILIES
from slotwise.tasks import get_task

ROOT = Path(__file__).parents[1]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MASK_ID, EOS_ID = 16, 2  # special tokens of that vocabulary
SHAPE = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "max_position_embeddings": 8192}
LLADA_SHAPE = {"d_model": 576, "mlp_hidden_size": 1536, "n_layers": 30, "n_heads": 9, "n_kv_heads": 3}
LLADA_SHAPE |= {"vocab_size": 49152, "embedding_size": 49152, "max_sequence_length": 8192}
# Each length's task and file.
INPUTS = {
    "short": ("gsm8k", "gsm8k/test.jsonl"),
    "long": ("trip_planning", "trip_planning/trip_planning.json"),
}
_LONG_PROMPT = 1000  # characters, which trips of about seven cities and more have


class Timing(NamedTuple):
    seconds: float
    result: Any


def timed(work: Callable[[], Any], repeats: int = 1) -> Timing:
    """The fastest of some runs."""
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        timings.append(Timing(time.perf_counter() - start, result))
    return min(timings, key=lambda timing: timing.seconds)


def compared(case: str, size: str, baseline: str, target: float | None, ours: float, theirs: float) -> Row:
    figures = {"ratio": theirs / ours, "seconds": ours, "baseline_seconds": theirs}
    return {"case": case, "input": size, "baseline": baseline, "target": target} | figures


def left_out(case: str, baseline: str, target: float | None, reason: str) -> Row:
    return {"case": case, "baseline": baseline, "target": target, "ratio": None, "left_out": reason}


@dataclass
class Setting:
    scratch: Path
    data: Path
    interpreters: dict[str, str | None]
    _models: dict[str, slotwise.Model] = field(default_factory=dict)

    def lacks(self, peer: str | None = None) -> str | None:
        """Why rows that need the prompts, and perhaps a peer, cannot be measured."""
        if peer and not self.interpreters[peer]:
            return f"no interpreter for {peer} was given"
        missing = [self.data / file for _, file in INPUTS.values() if not (self.data / file).exists()]
        return f"there is no {missing[0]}" if missing else None

    def checkpoint(self, family: str) -> Path:
        """In the published layout, which the peers load too."""
        if (folder := self.scratch / family).exists():
            return folder
        torch.manual_seed(0)
        ids = {"mask_token_id": MASK_ID, "eos_token_id": EOS_ID, "pad_token_id": EOS_ID}
        config = AutoConfig.for_model(
            FAMILIES[family].model_type, **SHAPE, **ids, tie_word_embeddings=False, initializer_range=0.04
        )
        weights = AutoModelForCausalLM.from_config(config).state_dict()
        # Sure of some tokens and not of others, as a trained model is. It never stops, so all write as much.
        weights["lm_head.weight"] *= 8
        weights["lm_head.weight"][:17] = 0
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        published = {FAMILIES[family].published_name(name): weight for name, weight in weights.items()}
        save_file(published, folder / "model.safetensors", {"format": "pt"})
        if family == "llada":  # the same weights for dllm's Llama, as its LLaDA class needs a GPU
            (folder / "stock").mkdir()
            save_file(weights, folder / "stock" / "model.safetensors", {"format": "pt"})
            write_json(
                folder / "stock" / "config.json",
                SHAPE | ids | {"model_type": "a2d-llama", "rope_theta": 5e5, "rms_norm_eps": 1e-5},
            )
        template = read_json(ROOT / "tests" / "goldens" / family / "config.json")
        shape = LLADA_SHAPE if family == "llada" else SHAPE | {"bos_token_id": None}
        write_json(folder / "config.json", template | shape | ids)
        return folder

    def model(self, family: str) -> slotwise.Model:
        if family not in self._models:
            self._models[family] = slotwise.load(self.checkpoint(family), device="cpu")
        return self._models[family]

    def prompts(self, model: slotwise.Model, count: int) -> Iterator[tuple[str, list[list[int]]]]:
        """For each length, this many test prompts as token ids."""
        for size, (name, file) in INPUTS.items():
            task = get_task(name)
            texts = (task.prompt(problem.statement) for problem in task.read(self.data / file))
            texts = (text for text in texts if size == "short" or len(text) > _LONG_PROMPT)
            yield size, [list(model.renderer.prompt(text)) for text in islice(texts, count)]

    def in_process(self, side: str, job: str, **arguments: Any) -> Row:
        """Run a function of `sides.py` in a new process of a peer's interpreter, or of ours."""
        write_json(path := self.scratch / "job.json", {"job": job, "arguments": arguments})
        command = [self.interpreters.get(side) or sys.executable, Path(__file__).with_name("sides.py"), path]
        ended = subprocess.run(command, capture_output=True, text=True)
        if ended.returncode:
            sys.exit(f"{side} failed at {job}:\n{ended.stderr[-3000:]}")
        return json.loads(path.read_text())
