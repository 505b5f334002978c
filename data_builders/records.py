"""A problem's solutions and judged steps as the rows that training reads."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from random import Random

from slotwise.files import Row
from slotwise.tasks import Task
from slotwise.tasks.base import NO, YES, Step, Thoughts


def answer_records(task: Task, statement: str, solutions: Iterable[Thoughts]) -> Iterator[Row]:
    prompt = task.prompt(statement)
    return (_record(prompt, (), "\n".join(solution)) for solution in solutions)


def thought_records(task: Task, statement: str, steps: Iterable[Step]) -> Iterator[Row]:
    prompt = task.prompt(statement)
    return (_record(prompt, earlier, thought) for earlier, thought, _ in steps)


def verdict_records(
    task: Task, statement: str, moves: Iterable[Step], is_new: Callable[[str], bool]
) -> Iterator[Row]:
    """A question for each state. States can recur between problems, and are asked about once."""
    for earlier, thought, good in moves:
        if is_new(question := task.question(statement, (*earlier, thought))):
            yield _record(question, (), YES if good else NO)


def comparison_records(
    task: Task, statement: str, moves: Iterable[Step], most: int, rng: Random
) -> Iterator[Row]:
    """For each state with good and bad next steps, up to `most` of them in random order, some of each."""
    options: defaultdict[Thoughts, dict[str, bool]] = defaultdict(dict)
    for earlier, thought, good in moves:
        options[earlier][thought] = good
    for earlier, judged in options.items():
        shuffled = rng.sample(list(judged), len(judged))
        one_of_each = list({judged[thought]: thought for thought in shuffled}.values())
        if len(one_of_each) < 2:
            continue
        candidates = list(dict.fromkeys([*one_of_each, *shuffled]))[:most]
        rng.shuffle(candidates)
        verdicts = [judged[thought] for thought in candidates]
        letter = rng.choice([letter for letter, good in zip(task.labels, verdicts, strict=False) if good])
        record = _record(task.comparison(statement, earlier, tuple(candidates)), (), letter)
        # `thoughts` would be rendered as the evaluator's own words, so the state has a field of its own.
        yield record | {
            "step": len(earlier),
            "state": list(earlier),
            "candidates": candidates,
            "good": verdicts,
        }


def _record(prompt: str, earlier: Thoughts, target: str) -> Row:
    messages = [{"role": "user", "content": prompt}]
    if earlier:  # an unfinished turn, which is how TRL reads a prompt that ends with the assistant
        messages.append({"role": "assistant", "content": "\n".join(earlier) + "\n"})
    completion = [{"role": "assistant", "content": target}]
    return {"prompt": messages, "completion": completion, "thoughts": list(earlier), "step": len(earlier)}
