"""Time LoRA training and decoding on a GPU, with random weights of the true 7-8B shapes.

    python benchmarks/full_size.py [llada] [dream] [refusion]

It needs torch, transformers, peft and accelerate, and prints one JSON line per case. `share_of_peak` sets
the blocks' matrix products against the card's rate on one large product.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from peft import LoraConfig

import slotwise
from slotwise.models.adapters import new_adapter
from slotwise.models.loading import Checkpoint
from slotwise.train.batching import Batcher
from slotwise.train.objectives import OBJECTIVES
from slotwise.train.records import Example

CONFIGS = Path(__file__).parents[1] / "tests" / "goldens"
PROMPT, WIDTH = 160, 48  # tokens, about those of a GSM8K step record
TRAIN_ROWS, TRAIN_STEPS = 16, 8


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def peak_rate() -> float:
    """FLOP/s on a product of two 8192 x 8192 matrices."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    matrix @ matrix
    _, seconds = timed(lambda: [matrix @ matrix for _ in range(20)])
    return 20 * 2 * 8192**3 / seconds


def decode(model: slotwise.Model, prompts: list[list[int]], method: Any) -> int:
    return sum(result.forward_tokens for result in slotwise.generate(model, prompts, method))


def train(model: slotwise.Model, prompts: list[list[int]], steps: int) -> int:
    batcher = Batcher(OBJECTIVES[model.family.objective](model.mask_id), model.eos_id, WIDTH, seed=0)
    examples = [Example(n, np.array(p), np.array(p[: WIDTH - 1]), "") for n, p in enumerate(prompts)]
    optimiser = torch.optim.AdamW(
        [p for p in model.network.parameters() if p.requires_grad], 1e-4, fused=True
    )
    for step in range(steps):
        batch = batcher([(example,) for example in examples], step)
        with torch.autocast("cuda", torch.bfloat16):
            loss = batcher.objective.loss(model, send_to_device(batch, model.device))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return steps * len(prompts) * (PROMPT + WIDTH)


def measure(family: str, peak: float) -> None:
    checkpoint = Checkpoint.open(CONFIGS / family / "real")
    checkpoint.folder = None  # random weights
    model = checkpoint.load()
    block_weights = sum(p.numel() for p in model.network.get_decoder().layers.parameters())
    model.network = new_adapter(model.network, LoraConfig(r=16, target_modules="all-linear"))
    prompts = np.random.default_rng(0).integers(1000, 100_000, (32, PROMPT)).tolist()

    def report(case: str, work: Callable[[], int], flops_per_weight: int) -> None:
        tokens, seconds = timed(work)
        figures = {
            "seconds": round(seconds, 2),
            "tokens_per_second": round(tokens / seconds),
            "share_of_peak": round(flops_per_weight * block_weights * tokens / seconds / peak, 2),
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        }
        print(json.dumps({"family": family, "case": case} | figures), flush=True)

    model.network.train()
    for case in ("train", "train_checkpointed"):
        train(model, prompts[:TRAIN_ROWS], 2)
        # Forward, and backward to the inputs only: the weights are frozen.
        report(case, partial(train, model, prompts[:TRAIN_ROWS], TRAIN_STEPS), 4)
        model.network.gradient_checkpointing_enable()

    model.network.eval().bfloat16()
    steps = 12 if model.card.attention == "full" else None  # ReFusion writes one token a pass
    decode(model, prompts[:2], slotwise.Denoise(max_new_tokens=4))
    report(
        "denoise_32_prompts",
        partial(decode, model, prompts, slotwise.Denoise(max_new_tokens=WIDTH, steps=steps)),
        2,
    )
    for method in (slotwise.Confidence(max_new_tokens=16), slotwise.MCTS(max_new_tokens=16)):
        report(f"{method.name}_1_prompt", partial(decode, model, prompts[:1], method), 2)


if __name__ == "__main__":
    rate = peak_rate()
    print(json.dumps({"device": torch.cuda.get_device_name(), "peak_tflops": round(rate / 1e12)}))
    for name in sys.argv[1:] or ["llada", "dream", "refusion"]:
        measure(name, rate)
