import pytest
import torch
from conftest import cli
from test_decoders import decoders
from test_generate import METHODS, PROMPTS
from training import logged

import slotwise

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_float32_results_equal_the_cpus(model, checkpoints, family, method):
    on_gpu = slotwise.load(checkpoints[family], dtype="float32")
    assert on_gpu.device.type == "cuda"
    assert slotwise.generate(on_gpu, PROMPTS, method) == slotwise.generate(model, PROMPTS, method)


@decoders
def test_published_decoders_equal_the_cpus(checkpoints, name, method):
    on_gpu, on_cpu = (slotwise.load(checkpoints[name], dtype="float32", device=d) for d in ("cuda", "cpu"))
    assert slotwise.generate(on_gpu, PROMPTS, method) == slotwise.generate(on_cpu, PROMPTS, method)


def test_default_bfloat16_is_near_float32_on_a_padded_batch(checkpoints, family):
    folder, real = checkpoints[family], torch.tensor([[1] * 7, [0] * 3 + [1] * 4]).bool()
    ids = [PROMPTS[1], PROMPTS[1][::-1]]
    fast = slotwise.load(folder, folder / "adapter")
    exact = slotwise.load(folder, folder / "adapter", device="cpu").logits(ids, real)[real]
    assert fast.dtype == torch.bfloat16
    assert (fast.logits(ids, real).cpu()[real] - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("flags", [[], ["--use_peft", "false"]], ids=["lora", "full"])
def test_default_training_lowers_the_validation_loss(checkpoints, family, records, tmp_path, flags):
    data = [
        "--dataset_name",
        records,
        "--eval_dataset_name",
        records,
        "--eval_on_start",
        "--output_dir",
        tmp_path,
    ]
    cli(
        "sft",
        "--model_name_or_path",
        checkpoints[family],
        "--max_steps",
        12,
        "--learning_rate",
        0.01,
        *data,
        *flags,
    )
    first, last = logged(tmp_path, "eval_loss")
    assert last < 0.8 * first
    (result,) = slotwise.generate(
        slotwise.load(tmp_path), "1 2 3 4", slotwise.MCTS(simulations=4, max_thoughts=1)
    )
    assert result.forward_tokens
