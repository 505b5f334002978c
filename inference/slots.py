"""One block of an answer as a decision problem: which open slot to fill next."""

from collections.abc import Sequence

from slotwise.inference.canvas import Canvas, InPlace, Written
from slotwise.inference.mcts import Option
from slotwise.inference.queries import Prediction, Prefix
from slotwise.inference.scheduler import Program, together
from slotwise.models.renderer import Tokens

# The filled slots and their tokens, in fill order where the model can see that order and by slot otherwise.
State = tuple[tuple[int, Tokens], ...]

_CACHED_TOKENS = 512  # of the states ahead of the decision; the oldest give way


class Block:
    """Filling is greedy and so deterministic, which lets each state be evaluated once."""

    def __init__(
        self,
        canvas: Canvas,
        slots: dict[int, range],
        token_threshold: float | None,
        known: Prefix | None = None,
    ) -> None:
        self.canvas, self.slots, self.token_threshold = canvas, slots, token_threshold
        self.stop_ids = canvas.model.stop_ids
        self.state: State = ()  # what has been decided
        self.known = known  # the cache of that state, or of its start
        self._options: dict[State, list[Option]] = {}
        self._prefixes: dict[State, Prefix] = {}
        self._room = max(_CACHED_TOKENS, 2 * sum(map(len, slots.values())))

    def open_slots(self, state: State) -> list[int]:
        """The unfilled slots before the first stop token. Those after it are no part of the answer."""
        filled = dict(state)
        end = min((slot for slot, tokens in state if tokens[-1] in self.stop_ids), default=max(self.slots))
        return [slot for slot in self.slots if slot <= end and slot not in filled]

    def written(self, state: State) -> Written:
        written = {
            place: token
            for slot, tokens in state
            for place, token in zip(self.slots[slot], tokens, strict=False)
        }
        if isinstance(self.canvas, InPlace):  # as in training, EOS fills what follows a stop token
            rest = range(self.canvas.end(written), self.canvas.width)
            written = dict.fromkeys(rest, self.canvas.model.eos_id) | written
        return written

    def has_text(self, option: Option) -> bool:
        return option.tokens[0] not in self.stop_ids

    def commit(self, options: Sequence[Option]) -> None:
        """Fill these slots, and forget the states that can no longer be reached."""
        for option in options:
            self.state = self._after(self.state, option.slot, option.tokens)
        self.known = self._prefix(self.state)
        decided = set(self.state)
        self._options = {state: found for state, found in self._options.items() if decided.issubset(state)}
        self._prefixes = {
            state: prefix for state, prefix in self._prefixes.items() if state[: len(decided)] == self.state
        }

    def options(self, state: State) -> Program[list[Option]]:
        """Each open slot's filling and reward.

        A slot of nothing but EOS is sure of itself and would always win, so it waits until no slot has text.
        """
        if state not in self._options:
            options = yield from self.evaluate(state, self.open_slots(state))
            self._options[state] = list(filter(self.has_text, options)) or options[:1]
        return self._options[state]

    def evaluate_all(self) -> Program[None]:
        """Evaluate every state that can follow the decided one, a whole level to a batch."""
        level = [self.state]
        while level:
            found = yield from together([self.options(state) for state in level])
            level = list(dict.fromkeys(option.state for options in found for option in options))

    def evaluate(self, state: State, slots: Sequence[int]) -> Program[list[Option]]:
        """One pass drafts all these slots; then they go on side by side, none seeing another."""
        if not slots:
            return []
        written = self.written(state)
        masks = [place for slot in self.open_slots(state) for place in self.slots[slot]]
        wanted = [self._ahead(slot, 0) for slot in slots]
        places = [place for own in wanted for place in own]
        (drafts,) = yield [self.canvas.draft(written, masks, places, self._prefix(state))]
        if drafts.prefix:
            self._remember(state, drafts.prefix)
        fills, start = [], 0
        for slot, own in zip(slots, wanted, strict=True):
            part = slice(start, start := start + len(own))
            draft = Prediction(drafts.tokens[part], drafts.confidences[part], drafts.prefix)
            fills.append(self._fill(state, written, slot, draft))
        return (yield from together(fills))

    def _fill(self, state: State, written: Written, slot: int, prediction: Prediction) -> Program[Option]:
        """Fill a slot from left to right, up to a stop token. The reward is its tokens' mean probability."""
        places = self.slots[slot]
        tokens: list[int] = []
        confidences: list[float] = []
        while True:
            for index, (token, confidence) in enumerate(
                zip(prediction.tokens, prediction.confidences, strict=True)
            ):
                if index and confidence < (self.token_threshold or 0):
                    break
                tokens.append(token)
                confidences.append(confidence)
                if token in self.stop_ids or len(tokens) == len(places):
                    fill = tuple(tokens)
                    return Option(slot, sum(confidences) / len(fill), self._after(state, slot, fill), fill)
            so_far = written | dict(zip(places, tokens, strict=False))
            (prediction,) = yield [
                self.canvas.follow(so_far, self._ahead(slot, len(tokens)), prediction.prefix)
            ]

    def _ahead(self, slot: int, filled: int) -> range:
        """The places of a slot that its next pass may fill."""
        return self.slots[slot][filled:][: 1 if self.token_threshold is None else None]

    def _after(self, state: State, slot: int, tokens: Tokens) -> State:
        after = (*state, (slot, tokens))
        return tuple(sorted(after)) if isinstance(self.canvas, InPlace) else after

    def _prefix(self, state: State) -> Prefix | None:
        """The cache of the longest start of the state that has one."""
        starts = (state[:length] for length in range(len(state), 0, -1)) if self._prefixes else ()
        return next((self._prefixes[start] for start in starts if start in self._prefixes), self.known)

    def _remember(self, state: State, prefix: Prefix) -> None:
        if state == self.state:
            self.known = prefix
            return
        self._prefixes[state] = prefix
        while sum(kept.segments[-1].shape[0] for kept in self._prefixes.values()) > self._room:
            del self._prefixes[next(iter(self._prefixes))]
