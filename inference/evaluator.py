"""A language model as a judge of chains: its probability of replying Yes rather than No."""

import itertools
from collections.abc import Sequence

from slotwise.errors import InputError
from slotwise.inference.queries import Query, Row, Sampling
from slotwise.inference.scheduler import Program
from slotwise.models.model import Model
from slotwise.tasks.base import NO, YES

_SHORTEST_CACHED = 16  # a shorter shared start is not worth a pass of its own


def judge(evaluator: Model, questions: Sequence[str]) -> Program[list[float]]:
    """Each question is asked apart, so scores compare between parents and no order can bias them."""
    renderer = evaluator.renderer
    yes, no = renderer.encode(YES)[0], renderer.encode(NO)[0]
    if yes == no:
        raise InputError(f"the evaluator's tokenizer cannot tell {YES} from {NO} by their first token")
    prompts = [renderer.prompt(question) for question in questions]
    reply = (evaluator.mask_id,) * ((evaluator.card.width or 1) if evaluator.card.attention == "full" else 1)
    if (longest := max(map(len, prompts)) + len(reply)) > evaluator.context:
        raise InputError(
            f"a question of {longest} tokens is beyond the evaluator's context of {evaluator.context}"
        )

    # A prompt's last token stays in its row, since its logits may be the ones that predict the reply.
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared, prefix = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns))), None
    if evaluator.card.attention == "slots" and shared >= _SHORTEST_CACHED and len(prompts) > 1:
        (remembered,) = yield [Query(evaluator, Row(prompts[0][:shared], (), keep=shared))]
        prefix = remembered.prefix
    else:
        shared = 0
    rows = [
        Row(
            prompt[shared:] + reply,
            (len(prompt) - shared,),
            tuple(range(shared, len(prompt) + len(reply))),
            prefix,
        )
        for prompt in prompts
    ]
    replies = yield [Query(evaluator, row, Sampling(among=(yes, no))) for row in rows]
    return [p if token == yes else 1 - p for (token,), (p,), *_ in replies]
