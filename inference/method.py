"""What all methods share: their result, and writing an answer at once or thought by thought."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from random import Random
from typing import ClassVar, NamedTuple

from slotwise.errors import InputError, require_at_least
from slotwise.inference.canvas import Canvas
from slotwise.inference.scheduler import Program
from slotwise.models.model import Model
from slotwise.models.renderer import Tokens
from slotwise.settings import setting
from slotwise.tasks.base import Task, Thoughts


class Candidate(NamedTuple):
    thoughts: Thoughts
    score: float  # the evaluator's probability that the chain is on its way to a solution


@dataclass
class Result:
    text: str | None  # None if the checkpoint has no tokenizer
    token_ids: list[int]  # of the text: no prompt, stop token or fill
    finished: bool  # false if the answer was cut off, or the chain met a dead end
    thoughts: list[str] = field(default_factory=list)
    slot_order: list[int] = field(default_factory=list)  # slot methods: the slots in the order filled
    candidates: list[list[Candidate]] = field(default_factory=list)  # `think`: each step's, best first
    forward_tokens: int = 0  # tokens that went through a network, padding and cached ones aside


class Job(NamedTuple):
    """All that a method gets of a problem. There is no reference answer in it."""

    model: Model
    evaluator: Model | None
    task: Task
    statement: str
    rng: Random

    def prompt(self, thoughts: Thoughts = ()) -> Tokens:
        return self.model.renderer.prompt(self.task.prompt(self.statement), thoughts)

    def chain_result(self, thoughts: Thoughts, finished: bool) -> Result:
        text = "\n".join(thoughts)
        return Result(text, list(self.model.renderer.encode(text)), finished, list(thoughts))


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    name: ClassVar[str]
    untuned_width: ClassVar[int] = 256

    max_new_tokens: int | None = setting(None, "places for one thought or answer; by default as in training")
    max_thoughts: int | None = setting(None, "the longest chain; by default the task's")
    seed: int = setting(0, "together with the problem, it decides every random choice")

    def __post_init__(self) -> None:
        require_at_least(1, self, "max_new_tokens", "max_thoughts")

    def check(self, model: Model, evaluator: Model | None) -> None:
        """Refuse models that this method cannot use."""
        if not model.family.diffusion:
            raise InputError(
                f"{self.name} needs a diffusion model; tune this autoregressive one with `--family dream`"
            )
        if model.card.unit == "verdict":
            raise InputError("this model was trained as an evaluator, not to write thoughts or answers")

    def width(self, model: Model) -> int:
        return self.max_new_tokens or model.card.width or self.untuned_width

    @abstractmethod
    def fill(self, canvas: Canvas, rng: Random) -> Program[Result]:
        """Write one thought or answer; `text` is left to the caller."""

    def fits(self, model: Model, prompt: Tokens) -> bool:
        return len(prompt) + self.width(model) <= model.context

    def write(self, model: Model, prompt: Tokens, rng: Random) -> Program[Result]:
        result = yield from self.fill(Canvas.new(model, prompt, self.width(model)), rng)
        result.text = model.text.decode(result.token_ids) if model.text else None
        return result

    def solve(self, job: Job) -> Program[Result]:
        if job.model.card.unit != "thought":
            return (yield from self.write(job.model, job.prompt(), job.rng))
        thoughts: Thoughts = ()
        slot_order, finished = [], False
        for _ in range(self.max_thoughts or job.task.max_thoughts):
            if finished or not self.fits(job.model, prompt := job.prompt(thoughts)):
                break
            step = yield from self.write(job.model, prompt, job.rng)
            if not (thought := (step.text or "").strip()):
                break
            thoughts += (thought,)
            slot_order += step.slot_order
            finished = job.task.finished(job.statement, thoughts)
        result = job.chain_result(thoughts, finished)
        result.slot_order = slot_order
        return result
