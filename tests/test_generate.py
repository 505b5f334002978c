import dataclasses
import math
from collections import Counter
from random import Random

import pytest
import torch

import slotwise
from slotwise import MCTS, Confidence, Denoise, InputError, Sequential, Think, generate
from slotwise.inference.canvas import Canvas
from slotwise.inference.evaluator import judge
from slotwise.inference.passes import answer
from slotwise.inference.queries import Prediction, Query, Row, Sampling
from slotwise.inference.scheduler import run
from slotwise.inference.slots import Block
from slotwise.tasks import Task, get_task

PROMPTS = [[5, 17, 99], [3, 140, 8, 61, 12, 77, 200], [9], [44, 45, 46, 47, 48]]
METHODS = [
    Denoise(max_new_tokens=14, block_length=8),
    Denoise(max_new_tokens=12, temperature=1.5, order="random"),
    Sequential(max_new_tokens=14, slot_size=3, slots_per_block=2),
    Confidence(max_new_tokens=12, token_threshold=0.5),
    MCTS(max_new_tokens=14, slot_size=2, simulations=12, exploration=1),
]


def finish(program):
    ((_, result),) = run([program], at_once=1)
    return result


def plain_confidence(model, prompt, width, slot_size, slots_per_block):
    """Slot filling one token and one whole uncached forward pass at a time."""
    filled = []  # (offset, token), in the order written

    def predict(written, offset, masked, first):
        if model.card.attention == "full":
            row = model.logits([prompt + [dict(written).get(o, model.mask_id) for o in range(width)]])[
                0, len(prompt) + offset
            ]
        else:
            cells = written + [(o, model.mask_id) for o in masked if first]
            positions = [*range(len(prompt)), *(len(prompt) + o for o, _ in cells)]
            logits = model.logits([prompt + [token for _, token in cells]], position_ids=[positions])[0]
            row = logits[positions.index(len(prompt) + offset) if first else -1]
        return row.index_fill(0, torch.tensor(model.mask_id), -math.inf).softmax(0).max(0)

    for block in range(0, width, slot_size * slots_per_block):
        slots = [
            range(s, s + slot_size) for s in range(block, block + slot_size * slots_per_block, slot_size)
        ]
        while slots:
            fills = {}
            for slot in slots:
                own, reward = [], 0
                for offset in slot:
                    probability, token = predict(filled + own, offset, [o for s in slots for o in s], not own)
                    own, reward = [*own, (offset, token.item())], reward + probability.item()
                fills[slot] = reward, own
            slots.remove(best := max(fills, key=lambda slot: fills[slot][0]))
            filled += fills[best][1]
    return [token for _, token in sorted(filled)], [offset // slot_size for offset, _ in filled[::slot_size]]


def test_batched_cached_slot_filling_equals_the_plain_one(model):
    model.stop_ids = frozenset()
    results = generate(model, PROMPTS, Confidence(max_new_tokens=18, slot_size=3, slots_per_block=3))
    assert [(r.token_ids, r.slot_order) for r in results] == [
        plain_confidence(model, p, 18, 3, 3) for p in PROMPTS
    ]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_results_do_not_depend_on_batching_or_order(model, method):
    together = generate(model, PROMPTS, method)
    assert generate(model, PROMPTS[::-1], method, batch_size=1, batch_tokens=1)[::-1] == together
    assert generate(model, PROMPTS, method, batch_size=3, batch_tokens=100) == together
    assert all(model.mask_id not in result.token_ids and result.forward_tokens for result in together)


def test_denoise_writes_refusions_slots_as_it_was_trained_to(checkpoints):
    model = slotwise.load(checkpoints["refusion"], device="cpu")
    by_token = generate(model, PROMPTS, Denoise(max_new_tokens=18, order="left_to_right"))
    by_slot = generate(model, PROMPTS, Sequential(max_new_tokens=18))
    assert [result.token_ids for result in by_token] == [result.token_ids for result in by_slot]
    with pytest.raises(InputError, match="one token a pass"):
        generate(model, PROMPTS, Denoise(steps=4))


def test_mcts_evaluates_each_state_once_and_its_slots_together(model, monkeypatch):
    model.stop_ids = frozenset()
    states, evaluate, passes = Counter(), Block.evaluate, []
    monkeypatch.setattr(
        Block, "evaluate", lambda self, state, slots: states.update([state]) or evaluate(self, state, slots)
    )
    model.network.register_forward_pre_hook(lambda *_: passes.append(1))

    generate(model, PROMPTS[0], MCTS(max_new_tokens=12, slot_size=3, simulations=50, exploration=1))

    assert set(states.values()) == {1}
    assert Counter(map(len, states))[1] == 4  # it looked past every first slot, and not only the one it chose
    assert len(passes) <= 3 * sum(len(state) < 4 for state in states) + 1


def test_evaluating_all_states_up_front_saves_passes_and_changes_no_choice(model, monkeypatch):
    model.stop_ids, passes = frozenset(), []
    method = MCTS(max_new_tokens=12, slot_size=3, exploration=1)
    model.network.register_forward_pre_hook(lambda *_: passes.append(1))
    (fast,) = generate(model, PROMPTS[0], method)
    assert len(passes) <= 4 * 3 + 1

    monkeypatch.setattr(Block, "evaluate_all", lambda *_: [])
    (lazy,) = generate(model, PROMPTS[0], method)
    assert (fast.token_ids, fast.slot_order) == (lazy.token_ids, lazy.slot_order)


def test_forward_tokens_are_the_tokens_that_ran(model):
    ran = []
    model.network.register_forward_pre_hook(
        lambda _, __, kwargs: ran.append(kwargs["input_ids"].numel()), with_kwargs=True
    )
    (result,) = generate(model, PROMPTS[1], METHODS[-1], batch_tokens=1)
    assert result.forward_tokens == sum(ran)


def test_samples_follow_the_models_distribution(model):
    row, count = Row((5, 17, model.mask_id), (2,)), 2000
    predictions = answer([Query(model, row, Sampling(2.0), [draw / count]) for draw in range(count)])
    logits = model.logits([row.tokens])[0, 2].index_fill(0, torch.tensor(model.mask_id), -math.inf)
    shares = torch.bincount(torch.tensor([p.tokens[0] for p in predictions]), minlength=len(logits)) / count
    torch.testing.assert_close(shares, (logits / 2).softmax(0), atol=1.5 / count, rtol=0)
    assert predictions[7].confidences == pytest.approx(
        [logits.softmax(0)[predictions[7].tokens[0]].item()], rel=1e-3
    )


def test_mask_is_never_predicted(model):
    model.network.lm_head.register_forward_hook(
        lambda _, __, out: out.index_fill(-1, torch.tensor(model.mask_id), 99)
    )
    (result,) = generate(model, PROMPTS[0], Denoise(max_new_tokens=4))
    assert model.mask_id not in result.token_ids


def scripted(method, model, script):
    """Run a method against a model that always predicts `script[offset]`, a token and its probability."""
    program, order = method.write(model, (1,), Random(0), (model.mask_id,) * len(script)), []
    try:
        queries = next(program)
        while True:
            order += [[column - 1 for column in query.row.scored] for query in queries]
            cells = [[script[column - 1] for column in query.row.scored] for query in queries]
            queries = program.send([Prediction(*map(list, zip(*row, strict=True))) for row in cells])
    except StopIteration as stop:
        return stop.value, order


def test_eos_fills_what_follows_a_stop_token_where_training_does(model):
    canvas = Canvas.new(model, (1,), (model.mask_id,) * 8)
    block = Block(canvas, canvas.blocks_of_slots(2, 3)[0], token_threshold=None)
    stop = model.renderer.end_of_turn
    fill = dict.fromkeys(range(4, 8), model.eos_id) if model.card.attention == "full" else {}
    assert block.written(((1, (7, stop)),)) == {2: 7, 3: stop} | fill
    assert block.written(((1, (7, 9)),)) == {2: 7, 3: 9}


def test_sure_eos_does_not_go_before_unsure_text(checkpoints):
    model = slotwise.load(checkpoints["llada"])
    script = [(10, 0.2), (11, 0.2), (12, 0.4), (13, 0.4), *[(model.eos_id, 0.99)] * 4]

    result, _ = scripted(Confidence(slot_size=2), model, script)
    assert (result.token_ids, result.slot_order, result.finished) == ([10, 11, 12, 13], [1, 0, 2], True)
    result, open_places = scripted(Denoise(), model, script)
    assert (result.token_ids, open_places[-1]) == ([10, 11, 12, 13], [4, 5, 6, 7])


def test_stop_token_leaves_no_hole_before_it_and_ends_the_answer(checkpoints):
    model = slotwise.load(checkpoints["llada"])
    script = [
        (10, 0.2),
        (11, 0.2),
        (12, 0.9),
        (model.renderer.end_of_turn, 0.9),
        (14, 0.5),
        (15, 0.5),
        (16, 0.5),
    ]
    result, _ = scripted(Confidence(slot_size=2, slots_per_block=3), model, script)
    assert (result.token_ids, result.slot_order, result.finished) == ([10, 11, 12], [1, 0], True)
    result, _ = scripted(Sequential(slot_size=2), model, script[4:])
    assert (result.token_ids, result.finished) == ([14, 15, 16], False)


@pytest.mark.parametrize("name", ["autoregressive", "llada", "dream"])
def test_evaluator_score_is_the_probability_of_yes_over_no(checkpoints, name):
    judge_model = slotwise.load(checkpoints[name], device="cpu")
    questions = [f"A start that is long enough to be cached. {end}" for end in ("a", "b and more", "")]
    expected = []
    for question in questions:
        logits = judge_model.logits([[*judge_model.renderer.prompt(question), judge_model.mask_id]])[0, -1]
        expected.append(logits[[ord("Y"), ord("N")]].softmax(0)[0].item())
    assert finish(judge(judge_model, questions)) == pytest.approx(expected, abs=1e-4)


class TwoSteps(Task):
    def finished(self, statement, thoughts):
        return len(thoughts) == 2

    def legal(self, statement, thoughts):
        return len(thoughts[-1]) % 2 == 0


def test_think_keeps_the_best_legal_proposals(model, evaluator):
    method = Think(max_new_tokens=6, proposals=24, beam=2, temperature=5)
    batches = []
    model.network.register_forward_pre_hook(lambda *_: batches.append(1))

    (result,) = generate(model, "Go", method, task=TwoSteps(), evaluator=evaluator)

    assert len(batches) <= 2 * (6 + 1)  # proposals share their passes
    first, second = result.candidates
    assert len({candidate.thoughts for candidate in first}) == len(first) > 2
    assert {candidate.thoughts[:1] for candidate in second} == {candidate.thoughts for candidate in first[:2]}
    assert all(TwoSteps().legal("Go", candidate.thoughts) for candidate in first + second)
    scores = finish(judge(evaluator, [TwoSteps().question("Go", candidate.thoughts) for candidate in second]))
    assert result.thoughts == list(second[scores.index(max(scores))].thoughts)
    assert result.finished
    assert (
        generate(model, ["Other", "Go"], method, task=TwoSteps(), evaluator=evaluator)[1].thoughts
        == result.thoughts
    )


def test_think_ends_unfinished_when_no_proposal_is_legal(model, evaluator):
    method, options = Think(max_new_tokens=6, temperature=5), {"task": "game24", "evaluator": evaluator}
    (result,) = generate(model, "1 2 3 4", method, **options)
    assert (result.text, result.finished) == ("", False)
    (result,) = generate(model, "1 2 3 4", dataclasses.replace(method, check_rules=False), **options)
    assert len(result.thoughts) == 3


def test_unusable_requests_are_refused(model, evaluator):
    for call, message in [
        (lambda: generate(model, [[1] * 1000]), "exceed the context of 1024"),
        (lambda: generate(model, [[1, 9999]]), "token ids from 0"),
        (lambda: generate(model, "1 2 3", task=get_task("game24")), "four whole numbers"),
        (lambda: generate(model, "Hi", Think()), "needs an evaluator"),
        (lambda: generate(evaluator, "Hi"), "needs a diffusion model"),
        (lambda: MCTS(simulations=0), "simulations must be at least 1"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    model.card = dataclasses.replace(model.card, unit="answer")
    with pytest.raises(InputError, match="thought adapter"):
        generate(model, "Hi", Think(), evaluator=evaluator)
