import json
import shutil

import pytest
import torch
from conftest import GOLDENS, cli
from safetensors.torch import load_file
from training import weights

import slotwise
from slotwise import InputError

IDS = [[1, 2, 3, 50, 7]]
STRONG = {"learning_rate": 0.02}


@pytest.fixture
def export(tmp_path):
    def export(*flags, name="export"):
        cli("export", *flags, "--output_dir", tmp_path / name)
        return tmp_path / name

    return export


def logits(*folders):
    return slotwise.load(*folders, device="cpu").logits(IDS)


def assert_same_model(exported, tuned):
    torch.testing.assert_close(logits(exported), logits(tuned), atol=2e-4, rtol=0)
    cards = [slotwise.load(folder, device="cpu").card for folder in (exported, tuned)]
    assert len({(card.family, card.attention, card.width, *card.trained_problems) for card in cards}) == 1


def test_adapter_takes_the_names_that_the_authors_class_saves(sft, export, checkpoints, family):
    targets = {
        "llada": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"],
        "dream": None,
        "refusion": ["q_proj", "k_proj", "v_proj", "o_proj"],
    }
    adapter = sft(checkpoints[family], lora_target_modules=targets[family], **STRONG)

    exported = export("--adapter", adapter)

    theirs = {name for name in weights(GOLDENS / family / "adapter") if "lora_" in name}
    assert weights(exported).keys() == theirs
    config = json.loads((exported / "adapter_config.json").read_text())
    assert {f"base_model.model.{name}.lora_A.weight" for name in config["target_modules"]} == {
        name for name in theirs if "lora_A" in name
    }
    assert config["task_type"] is None
    assert_same_model(exported, adapter)


def test_merged_model_has_the_published_layout_and_the_authors_logits(export, family, tmp_path):
    base = shutil.copytree(GOLDENS / family, tmp_path / "base")
    (base / "modeling.py").write_text("# theirs")

    exported = export("--model_name_or_path", base, "--adapter", base / "adapter", "--merge")

    assert weights(exported).keys() == load_file(base / "model.safetensors").keys()
    assert json.loads((exported / "config.json").read_text()) == json.loads(
        (base / "config.json").read_text()
    )
    assert (exported / "modeling.py").read_text() == "# theirs"
    torch.testing.assert_close(logits(exported), logits(base, base / "adapter"), atol=2e-4, rtol=0)
    assert not torch.allclose(logits(exported), logits(base), atol=0.01)


def test_tuned_model_and_its_adapter_find_their_published_ancestor(sft, export, checkpoints):
    model = sft(checkpoints["llada"], "model", use_peft=False, **STRONG)
    adapter = sft(model, "adapter", lora_modules_to_save=["embed_tokens", "lm_head"], **STRONG)

    whole, merged = export("--model_name_or_path", model), export("--adapter", adapter, "--merge", name="m")
    renamed = export("--adapter", adapter, name="renamed")

    assert weights(whole).keys() == weights(merged).keys() == weights(checkpoints["llada"]).keys()
    assert_same_model(whole, model)
    assert_same_model(merged, adapter)
    torch.testing.assert_close(logits(whole, renamed), logits(adapter))


@pytest.mark.parametrize(
    "settings",
    [{}, {"lora_target_modules": ["lm_head"]}, {"lora_modules_to_save": ["embed_tokens"]}],
    ids=["blocks", "head", "embeddings"],
)
def test_adapted_model_with_a_tied_head_merges_exactly(sft, export, checkpoints, settings, capsys):
    adapter = sft(checkpoints["autoregressive"], family="dream", **settings, **STRONG)
    with pytest.raises(InputError, match="not a published dream model"):
        export("--adapter", adapter)

    exported = export("--adapter", adapter, "--merge")

    assert "in slotwise only" in capsys.readouterr().out
    assert ("lm_head.weight" in weights(exported)) == bool(settings)
    assert_same_model(exported, adapter)


@pytest.mark.parametrize("attention", ["full", "steps"])
def test_export_says_when_our_attention_is_needed(sft, export, checkpoints, attention, capsys):
    adapter = sft(checkpoints["dream"], attention=attention)
    exported = export("--adapter", adapter, "--merge", "--dtype", "bfloat16")
    assert ("trained with steps attention" in capsys.readouterr().out) == (attention == "steps")
    assert slotwise.load(exported, device="cpu").card.attention == attention
    assert {tensor.dtype for tensor in weights(exported).values()} == {torch.bfloat16}
    assert json.loads((exported / "config.json").read_text())["torch_dtype"] == "bfloat16"


def test_export_overwrites_nothing_and_leaves_nothing_after_an_error(export, checkpoints, tmp_path):
    llada, dream = checkpoints["llada"], checkpoints["dream"]
    with pytest.raises(InputError, match="is not empty"):
        export("--model_name_or_path", llada, name=dream)
    with pytest.raises(InputError, match="for another model"):
        export("--model_name_or_path", dream, "--adapter", llada / "adapter", "--merge")
    assert not list(tmp_path.iterdir())
