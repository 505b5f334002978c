import json

import pytest
import yaml
from conftest import cli, read_jsonl, write_jsonl

import slotwise
from slotwise import InputError

pytest.importorskip("lm_eval")
QUESTIONS = ["What is 1 + 1?", "Spell <|mask|>.", "Name a colour."]


@pytest.fixture
def harness(checkpoints, tmp_path):
    """The real harness's command, on a local task. It returns the samples that it logged."""

    def harness(model_args, *flags, **task):
        data = write_jsonl(tmp_path / "rows.jsonl", [{"question": q, "answer": "2"} for q in QUESTIONS])
        config = {
            "task": "local",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
            "test_split": "test",
            "output_type": "generate_until",
            "doc_to_text": "{{question}}",
            "doc_to_target": "{{answer}}",
            "generation_kwargs": {"until": ["]"], "max_gen_toks": 8},
        }
        (tmp_path / "local.yaml").write_text(yaml.safe_dump(config | task))
        cli(
            *("lm_eval", "--model", "slotwise", "--tasks", tmp_path / "local.yaml", "--log_samples", *flags),
            *("--model_args", f"pretrained={checkpoints['llada']},dtype=float32,{model_args}"),
            *("--output_path", tmp_path / "out"),
        )
        (results,) = (tmp_path / "out").glob("*/results_*.json")
        assert "exact_match,none" in json.loads(results.read_text())["results"]["local"]
        return [sample["resps"][0] for sample in read_jsonl(next(results.parent.glob("samples_*")))]

    return harness


@pytest.mark.parametrize("chat", [False, True])
def test_the_harness_gets_our_decoders_text_up_to_its_stop(harness, checkpoints, chat):
    replies = harness("method=mcts,simulations=4,slot_size=2", *["--apply_chat_template"] * chat)

    model = slotwise.load(checkpoints["llada"], device="cpu")
    prompts = QUESTIONS if chat else list(map(model.renderer.encode, QUESTIONS))
    results = slotwise.generate(model, prompts, slotwise.MCTS(simulations=4, slot_size=2, max_new_tokens=8))
    assert replies == [[result.text.partition("]")[0]] for result in results]
    assert any("]" in result.text for result in results)


def test_repeats_of_a_sampled_prompt_differ(harness):
    sampling = {"until": [], "max_gen_toks": 8, "do_sample": True, "temperature": 5}
    assert all(len(set(own)) == 2 for own in harness("method=denoise", repeats=2, generation_kwargs=sampling))


@pytest.mark.parametrize(
    ("model_args", "task", "message"),
    [
        (
            "method=denoise",
            {"output_type": "loglikelihood", "generation_kwargs": None},
            "generation tasks only",
        ),
        ("method=think,evaluator=random", {}, "--apply_chat_template"),
        ("simulation=3,method=mcts", {}, "did you mean 'simulations'"),
    ],
)
def test_what_cannot_work_is_named(harness, model_args, task, message):
    with pytest.raises(InputError, match=message):
        harness(model_args, **task)
