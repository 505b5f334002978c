"""One block of an answer as a decision problem: which open slot to fill next."""

from collections.abc import Sequence

from slotwise.inference.canvas import Canvas, InPlace
from slotwise.inference.mcts import Option
from slotwise.inference.queries import Prediction, Query
from slotwise.inference.scheduler import Program, together
from slotwise.models.renderer import Tokens

# The filled slots and their tokens, in fill order where the model can see that order and by slot otherwise.
State = tuple[tuple[int, Tokens], ...]


class Block:
    """Filling is greedy and so deterministic, which lets each state be evaluated once."""

    def __init__(self, canvas: Canvas, places: range, slot_size: int, token_threshold: float | None) -> None:
        self.canvas, self.stop_ids, self.token_threshold = canvas, canvas.model.stop_ids, token_threshold
        self.slots = {
            start // slot_size: range(start, min(start + slot_size, places.stop))
            for start in places[::slot_size]
        }
        self._known: dict[State, list[Option]] = {}

    def open_slots(self, state: State) -> list[int]:
        """The unfilled slots before the first stop token. Those after it are no part of the answer."""
        filled = dict(state)
        end = min((slot for slot, tokens in state if tokens[-1] in self.stop_ids), default=max(self.slots))
        return [slot for slot in self.slots if slot <= end and slot not in filled]

    def written(self, state: State) -> dict[int, int]:
        written = {
            place: token
            for slot, tokens in state
            for place, token in zip(self.slots[slot], tokens, strict=False)
        }
        if isinstance(self.canvas, InPlace):  # as in training, EOS fills what follows a stop token
            rest = range(self.canvas.end(written), self.canvas.width)
            written = dict.fromkeys(rest, self.canvas.model.eos_id) | written
        return written

    def options(self, state: State) -> Program[list[Option]]:
        """Each open slot's filling and reward.

        A slot of nothing but EOS is sure of itself and would always win, so it waits until no slot has text.
        """
        if state not in self._known:
            options = yield from self.evaluate(state, self.open_slots(state))
            with_text = [
                option for option in options if dict(option.state)[option.slot][0] not in self.stop_ids
            ]
            self._known[state] = with_text or options[:1]
        return self._known[state]

    def evaluate_all_from(self, state: State) -> Program[None]:
        """Evaluate every state that can follow this one, a whole level to a batch."""
        level = [state]
        while level:
            found = yield from together([self.options(state) for state in level])
            level = list(dict.fromkeys(option.state for options in found for option in options))

    def evaluate(self, state: State, slots: Sequence[int]) -> Program[list[Option]]:
        """One pass drafts all these slots; then they go on side by side, none seeing another."""
        if not slots:
            return []
        written = self.written(state)
        places = [place for slot in slots for place in self.slots[slot]]
        (drafts,) = yield [Query(self.canvas.model, self.canvas.draft(written, places))]
        fills = []
        for slot in slots:
            start = places.index(self.slots[slot].start)
            own = slice(start, start + len(self.slots[slot]))
            fills.append(
                self._fill(state, written, slot, Prediction(drafts.tokens[own], drafts.confidences[own]))
            )
        return (yield from together(fills))

    def _fill(
        self, state: State, written: dict[int, int], slot: int, prediction: Prediction
    ) -> Program[Option]:
        """Fill a slot from left to right, up to a stop token. The reward is its tokens' mean probability."""
        places = self.slots[slot]
        tokens: list[int] = []
        confidences: list[float] = []
        while True:
            for index, (token, confidence) in enumerate(
                zip(prediction.tokens, prediction.confidences, strict=True)
            ):
                if index and (self.token_threshold is None or confidence < self.token_threshold):
                    break
                tokens.append(token)
                confidences.append(confidence)
                if token in self.stop_ids or len(tokens) == len(places):
                    after = (*state, (slot, tuple(tokens)))
                    after = tuple(sorted(after)) if isinstance(self.canvas, InPlace) else after
                    return Option(slot, sum(confidences) / len(tokens), after)
            ahead = places[len(tokens) :][: 1 if self.token_threshold is None else None]
            row = self.canvas.follow(written | dict(zip(places, tokens, strict=False)), ahead)
            (prediction,) = yield [Query(self.canvas.model, row)]
