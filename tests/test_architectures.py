"""Ordinary language models as proposers and evaluators."""

import pytest
import torch
from accelerate import dispatch_model
from conftest import PROMPTS
from transformers import AutoConfig, AutoModelForCausalLM

import slotwise
from slotwise.models.families import STOCK_TYPES

SMALL = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
    "eos_token_id": 255,
    "bos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def saved(folder, model_type, **changes):
    defaults = AutoConfig.for_model(model_type)
    shape = SMALL | {key: value for key, value in EXPERTS.items() if hasattr(defaults, key)} | changes
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape)).eval()
    network.save_pretrained(folder)
    return network


def continued(model):
    """Prompts of uneven length in one batch, which exercises the masks and the cache."""
    return [r.token_ids for r in slotwise.generate(model, PROMPTS, slotwise.Autoregressive(max_new_tokens=6))]


@pytest.mark.parametrize("model_type", STOCK_TYPES)
def test_every_listed_architecture_writes_what_transformers_writes(tmp_path, model_type):
    network = saved(tmp_path, model_type)
    expected = [
        network.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in PROMPTS
    ]
    model = slotwise.load(tmp_path, device="cpu")
    assert continued(model) == [[token for token in tokens if token != 255] for tokens in expected]

    padded, real = [[7, 7, *PROMPTS[0]]], [[0, 0, 1, 1, 1]]
    logits = model.logits(padded, real, [[0, 0, 0, 1, 2]])[0, 3:]
    torch.testing.assert_close(
        logits, network(torch.tensor(PROMPTS[:1])).logits[0, :-1], atol=1e-4, rtol=1e-4
    )


def test_the_context_ends_where_a_sliding_window_would_begin(tmp_path):
    saved(tmp_path, "mistral", sliding_window=8)
    with pytest.raises(slotwise.InputError, match="context of 8"):
        continued(slotwise.load(tmp_path))
    with pytest.raises(slotwise.InputError, match="sliding window"):
        slotwise.load(tmp_path, max_length=9)


def test_layers_that_accelerate_has_dispatched_give_the_same_tokens(tmp_path):
    saved(tmp_path, "llama")
    model = slotwise.load(tmp_path, dtype="float32", device="auto")
    expected = continued(model)
    layout = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"), "cpu")
    layout |= {"model.layers.1": "disk", "lm_head": "disk"}
    dispatch_model(model.network.cpu(), layout, main_device="cpu", offload_dir=tmp_path / "offload")
    assert continued(model) == expected


def test_four_bit_weights_stay_close(tmp_path):
    saved(tmp_path, "llama", hidden_size=64, intermediate_size=64, head_dim=32, initializer_range=0.05)
    full, small = (slotwise.load(tmp_path, load_in_4bit=bits) for bits in (False, True))
    assert type(small.network.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    assert torch.cosine_similarity(full.logits(PROMPTS[1:2]), small.logits(PROMPTS[1:2]), 2).min() > 0.9
