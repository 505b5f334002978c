"""Agreement with the authors' own code. SLOTWISE_GOLDENS names another folder of cases to check."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from conftest import GOLDENS
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import slotwise
from slotwise.models.loading import Checkpoint
from slotwise.train.objectives import OBJECTIVES, UNSCORED, Batch

FOLDER = Path(os.environ.get("SLOTWISE_GOLDENS") or GOLDENS)
SUITES = {path.parent: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*/cases.json"))}


def cases(kind, wanted=lambda case: True):
    found = [
        pytest.param(folder, case, id=f"{folder.name}-{case['name']}")
        for folder, suite in SUITES.items()
        for case in suite.get(kind, [])
        if wanted(case)
    ]
    return pytest.mark.parametrize(("folder", "case"), found)


def load(folder, adapter=False):
    return slotwise.load(folder, folder / "adapter" if adapter else None, device="cpu")


def test_golden_folder_has_cases():
    assert SUITES, f"no <family>/cases.json in {FOLDER}"
    assert all(suite["forward"] for suite in SUITES.values())


@pytest.mark.parametrize("adapter", [False, True], ids=["base", "adapter"])
@cases("forward")
def test_golden_forward(folder, case, adapter):
    logits = load(folder, adapter).logits(case["input_ids"], case["attention_mask"], case["position_ids"])

    expected = load_file(folder / "expected.safetensors")[case["adapter_logits" if adapter else "logits"]]
    for row, raw in enumerate(expected):
        real = torch.tensor(case["attention_mask"][row] if case["attention_mask"] else [1] * len(raw)).bool()
        wanted = raw[real]
        if SUITES[folder]["family"] == "dream":
            wanted = torch.cat([wanted[:1], wanted[:-1]])
        torch.testing.assert_close(
            logits[row, real], wanted, atol=SUITES[folder]["tolerance"]["logits_abs"], rtol=0
        )


@cases("loss")
def test_golden_loss(folder, case):
    model = load(folder)
    tokens = torch.tensor(case["input_ids"])
    real = torch.tensor(case.get("attention_mask") or torch.ones_like(tokens).tolist()).bool()
    on_masks = torch.tensor(case["clean_ids"]).where(tokens == model.mask_id, UNSCORED)
    batch = Batch(
        tokens,
        torch.tensor(case.get("position_ids") or [list(range(tokens.shape[1]))] * len(tokens)),
        real,
        torch.tensor(case["labels"]) if "labels" in case else on_masks,
        torch.tensor(case["p_mask"])[:, None],
        (real.sum(1) - torch.tensor(case["prompt_lengths"]))[:, None],
    )
    options = {"cart_p": case["cart_p"]} if case.get("cart_p") else {}

    loss = OBJECTIVES[model.family.objective](model.mask_id, **options).loss(model, batch)

    assert loss.item() == pytest.approx(case["loss"], abs=SUITES[folder]["tolerance"]["loss_abs"])


def method_of(case):
    """The authors' settings in ours."""
    settings = case["settings"]
    width = settings.get("gen_length") or settings["max_new_tokens"]
    if case["decoder"] == "generate_refusion":
        slots = math.ceil(width / settings["slot_size"])
        return slotwise.Infill(
            max_new_tokens=slots * settings["slot_size"],
            slots_per_block=slots // settings["serial_num_blocks"],
            **{name: settings[name] for name in ("slot_size", "slot_threshold", "token_threshold")},
        )
    return slotwise.Denoise(
        max_new_tokens=width,
        schedule="dream" if "dream" in case["decoder"] else "llada",
        order={"entropy": "entropy", "topk_margin": "margin"}.get(settings.get("alg"), "confidence"),
        guidance=settings.get("cfg_scale", 0),
        cache={"none": None}.get(settings.get("cache"), settings.get("cache")),
        eos_last=False,
        **{name: settings.get(name) for name in ("steps", "block_length", "threshold")},
    )


@cases("decode")
def test_golden_decode(folder, case):
    model = load(folder, case["adapter"])
    masks = case.get("attention_mask") or [[1] * len(prompt) for prompt in case["prompt"]]
    prompts = [
        [t for t, real in zip(*pair, strict=True) if real] for pair in zip(case["prompt"], masks, strict=True)
    ]

    results = slotwise.generate(model, prompts, method_of(case))

    if "commit_order" in case:
        committed = [place // case["settings"]["slot_size"] for place in case["commit_order"][0]]
        slots, order = list(dict.fromkeys(committed)), results[0].slot_order
        if case["gap_before_eos"]:  # the authors' decoder stops with slots open before EOS; ours goes on
            assert order[: len(slots)] == slots != order
            assert sorted(order) == list(range(max(slots) + 1))
            return
        assert order == slots
    expected = [output[: [*output, model.eos_id].index(model.eos_id)] for output in case["output"]]
    assert [result.token_ids for result in results] == expected


@pytest.mark.parametrize(
    ("family", "parameters", "tensors", "context"),
    [
        ("llada", 8_015_581_184, 291, 4096),
        ("dream", 7_615_616_512, 339, 2048),
        ("refusion", 8_188_564_480, 399, 40960),
    ],
)
def test_golden_full_size_configs_give_the_published_shapes(family, parameters, tensors, context):
    checkpoint = Checkpoint.open(GOLDENS / family / "real")
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(checkpoint.config)

    assert checkpoint.card.family == family
    assert (network.num_parameters(), len(network.state_dict()), checkpoint.context) == (
        parameters,
        tensors,
        context,
    )
