"""Running a method on many prompts at once."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from random import Random
from typing import Any

from slotwise.errors import InputError
from slotwise.inference.denoise import Denoise
from slotwise.inference.method import Job, Method, Result
from slotwise.inference.scheduler import Program, metered, run
from slotwise.inference.think import Think
from slotwise.models.model import Model
from slotwise.tasks import Task, get_task

BATCH_SIZE = 32


def generate(
    model: Model,
    prompts: Any,
    method: Method | None = None,
    *,
    task: Task | str | None = None,
    evaluator: Model | None = None,
    batch_size: int = BATCH_SIZE,
    batch_tokens: int | None = None,
) -> list[Result]:
    """One result for each prompt, by `method` (`Denoise()` if none is given).

    A text is a problem of `task`, by default the one that the model was tuned on; it goes through the
    task's prompt and the chat template. Token ids are continued as they are, by one thought or answer.
    `batch_size` problems run together, in forward passes of about `batch_tokens` tokens at most.
    """
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if prompts and isinstance(prompts[0], Integral):
        prompts = [prompts]
    task = task if isinstance(task, Task) else get_task(task or model.card.task)
    results = dict(stream(model, prompts, method or Denoise(), task, evaluator, batch_size, batch_tokens))
    return [results[index] for index in range(len(prompts))]


def stream(
    model: Model,
    prompts: Sequence[str | Sequence[int]],
    method: Method,
    task: Task,
    evaluator: Model | None,
    batch_size: int,
    batch_tokens: int | None,
) -> Iterator[tuple[int, Result]]:
    """Each prompt's index and result, as it finishes. Every prompt is checked before any runs."""
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}")
    method.check(model, evaluator)
    programs = [metered(_program(model, prompt, method, task, evaluator)) for prompt in prompts]
    for index, (result, forward_tokens) in run(programs, min(batch_size, len(programs)), batch_tokens):
        result.forward_tokens = forward_tokens
        yield index, result


def _program(
    model: Model, prompt: str | Sequence[int], method: Method, task: Task, evaluator: Model | None
) -> Program[Result]:
    # Seeded by the problem itself, so that its result does not depend on its place or its neighbours.
    if isinstance(prompt, str):
        statement = task.normalise(prompt)
        job = Job(model, evaluator, task, statement, Random(f"{method.seed} {statement}"))
        tokens, program = job.prompt(), method.solve(job)
    else:
        if isinstance(method, Think):
            raise InputError("think takes problems as text, not as token ids")
        tokens, vocabulary = tuple(map(int, prompt)), model.network.config.vocab_size
        if not tokens or not all(0 <= token < vocabulary for token in tokens):
            raise InputError(f"a prompt must be one or more token ids from 0 to {vocabulary - 1}")
        program = method.write(model, tokens, Random(f"{method.seed} {tokens}"))
    if not method.fits(model, tokens):
        raise InputError(
            f"a prompt of {len(tokens)} tokens and {method.width(model)} new ones exceed the context of "
            f"{model.context}; lower max_new_tokens or raise max_length"
        )
    return program
