"""Time the decoders on random weights of SmolLM2-135M's shape, and the memory of a search over a large block.

python benchmarks/decoding.py
"""

import resource
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig

from slotwise import MCTS, Autoregressive, Confidence, Denoise, Infill, Model, Prior, generate
from slotwise.inference.prior import PriorCard, SlotPrior
from slotwise.inference.views import HIDDEN_STATES, STATISTICS
from slotwise.models.card import Card
from slotwise.models.families import FAMILIES
from slotwise.models.loading import Checkpoint

SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}


def random_model(name: str, shape: dict[str, int]) -> Model:
    """It never stops, so that every method writes the same number of tokens."""
    torch.manual_seed(0)
    family = FAMILIES[name]
    config = AutoConfig.for_model(family.model_type, **shape, mask_token_id=1, eos_token_id=2)
    model = Checkpoint.assemble(None, config, Card(name, family.attention), None, 4096).load()
    model.stop_ids = frozenset()
    return model


def prompts(count: int, length: int) -> torch.Tensor:
    return torch.randint(3, 500, (count, length), generator=torch.Generator().manual_seed(0))


def untrained_prior(model: Model, model_size: int) -> SlotPrior:
    card = PriorCard(
        model.card.family, model.card.attention, None, None, model.signature, 4, True, model_size, 64, []
    )
    return SlotPrior(card)


def report(case: str, model: Model, inputs: torch.Tensor, method) -> None:
    start = time.perf_counter()
    tokens = sum(result.forward_tokens for result in generate(model, inputs, method))
    print(f"{case:52} {time.perf_counter() - start:6.1f} s {tokens:10,} forward tokens", flush=True)


def search_memory() -> None:
    """First, because the peak of a process only rises."""
    model = random_model("refusion", SMALL)
    for slots in (8, 32):
        method = MCTS(
            max_new_tokens=32 * slots, slot_size=32, slots_per_block=slots, simulations=16, token_threshold=0
        )
        report(f"mcts, one block of {slots} slots of 32, small model", model, prompts(1, 64), method)
        print(f"{'  peak memory':52} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:6.0f} MiB")


def slot_methods() -> None:
    model = random_model("refusion", SMOLLM2)
    with tempfile.TemporaryDirectory() as folder:
        untrained_prior(model, SMOLLM2["hidden_size"]).save(Path(folder))
        size = {"max_new_tokens": 16}
        for method in (Infill(**size), Confidence(**size), Prior(**size, prior=folder), MCTS(**size)):
            for count, length in ((1, 64), (4, 256)):
                report(
                    f"{method.name}, {count} x {length} prompt tokens", model, prompts(count, length), method
                )

    prior = untrained_prior(model, 4096).eval()
    features = torch.rand(4, STATISTICS + HIDDEN_STATES * 4096).numpy(), torch.rand(4).numpy()
    start = time.perf_counter()
    for _ in range(1000):
        prior.weigh(features)
    print(f"{'a prior for an 8B model, one decision of 4 slots':52} {time.perf_counter() - start:6.2f} ms")


def baselines() -> None:
    model = random_model("llada", SMOLLM2)
    for cache in (None, "prefix", "dual"):
        method = Denoise(max_new_tokens=32, steps=8, block_length=16, cache=cache)
        report(f"denoise, 2 x 128 prompt tokens, cache {cache}", model, prompts(2, 128), method)

    model, inputs = random_model("autoregressive", SMOLLM2), prompts(8, 128)
    report("autoregressive, 8 x 128 prompt tokens", model, inputs, Autoregressive(max_new_tokens=32))
    start = time.perf_counter()
    model.network.generate(inputs.to(model.device), max_new_tokens=32, min_new_tokens=32, pad_token_id=0)
    print(f"{'  the same by transformers':52} {time.perf_counter() - start:6.1f} s")


if __name__ == "__main__":
    search_memory()
    slot_methods()
    baselines()
