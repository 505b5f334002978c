"""`think`: the diffusion model proposes next thoughts, and a language model picks (Diffuse Thinking)."""

from dataclasses import dataclass

from slotwise.errors import InputError, require_at_least
from slotwise.inference.denoise import Denoise, Order
from slotwise.inference.evaluator import judge
from slotwise.inference.method import Candidate, Job, Result
from slotwise.inference.scheduler import Program, together
from slotwise.models.model import Model
from slotwise.settings import setting
from slotwise.tasks.base import Thoughts


@dataclass(frozen=True, kw_only=True)
class Think(Denoise):
    """A beam search over chains of thoughts. The settings of `Denoise` say how a proposal is written."""

    name = "think"
    untuned_width = 64

    proposals: int = setting(8, "next thoughts proposed for each chain")
    beam: int = setting(1, "chains kept at each step")
    check_rules: bool = setting(True, "drop proposals that break the task's rules")
    temperature: float = setting(1.0, "of the proposals")
    # Keeping the most confident samples first would undo the sampling and make proposals alike.
    order: Order = setting("left_to_right", "which of a pass's predictions are kept first")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "proposals", "beam")

    def check(self, model: Model, evaluator: Model | None) -> None:
        super().check(model, evaluator)
        if model.card.unit == "answer":
            raise InputError(
                "think needs a thought adapter or an untuned model; this one writes whole answers"
            )
        if evaluator is None:
            raise InputError("think needs an evaluator: a language model that picks among the proposals")

    def solve(self, job: Job) -> Program[Result]:
        task, statement = job.task, job.statement
        beam, history = [Candidate((), 1.0)], []

        def finished(candidate: Candidate) -> bool:
            return bool(candidate.thoughts) and task.finished(statement, candidate.thoughts)

        for _ in range(self.max_thoughts or task.max_thoughts):
            proposed = yield from together(
                [self.propose(job, kept.thoughts) for kept in beam if not finished(kept)]
            )
            distinct: dict[object, Thoughts] = {}
            for chain in (chain for chains in proposed for chain in chains):
                if not self.check_rules or task.legal(statement, chain):
                    distinct.setdefault(task.state(statement, chain), chain)
            candidates = yield from self.evaluate(job, list(distinct.values()))
            history.append(candidates)
            if not (ranked := _best_first([*filter(finished, beam), *candidates])):
                break
            beam = ranked[: self.beam]
            if finished(beam[0]):
                break
        result = job.chain_result(beam[0].thoughts, finished(beam[0]))
        result.candidates = history
        return result

    def propose(self, job: Job, thoughts: Thoughts) -> Program[list[Thoughts]]:
        """The chain with each distinct next thought."""
        if not self.fits(job.model, prompt := job.prompt(thoughts)):
            return []
        samples = yield from together([self.write(job.model, prompt, job.rng) for _ in range(self.proposals)])
        texts = [(sample.text or "").strip() for sample in samples]
        if job.model.card.unit is None:  # an untuned model writes on past its next step
            texts = [text.partition("\n")[0].strip() for text in texts]
        return [(*thoughts, text) for text in dict.fromkeys(texts) if text]

    def evaluate(self, job: Job, chains: list[Thoughts]) -> Program[list[Candidate]]:
        if not chains:
            return []
        assert job.evaluator is not None
        scores = yield from judge(
            job.evaluator, [job.task.question(job.statement, chain) for chain in chains]
        )
        return _best_first(list(map(Candidate, chains, scores)))


def _best_first(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.score)
