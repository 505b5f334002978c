"""How a half-written answer is shown to a model, which depends on the model's attention."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from slotwise.inference.queries import Prefix, Query, Row
from slotwise.inference.scheduler import Program
from slotwise.models.model import Model
from slotwise.models.renderer import Tokens

Written = dict[int, int]  # offset in the answer to token, in the order of writing


class Canvas(ABC):
    """A prompt followed by `width` places, which are filled one block at a time."""

    def __init__(self, model: Model, prompt: Tokens, width: int) -> None:
        self.model, self.prompt, self.width = model, prompt, width
        self.answer: list[int] = []  # the finished blocks

    @staticmethod
    def new(model: Model, prompt: Tokens, width: int) -> "Canvas":
        return (InPlace if model.card.attention == "full" else FillOrder)(model, prompt, width)

    def blocks(self, length: int) -> list[range]:
        return [range(start, min(start + length, self.width)) for start in range(0, self.width, length)]

    def end(self, written: Written) -> int:
        """The place of the first stop token, or the width if there is none."""
        stops = (place for place, token in written.items() if token in self.model.stop_ids)
        return min(stops, default=self.width)

    @abstractmethod
    def begin_block(self) -> Program[None]:
        """Do the work that all of the next block's rows share."""

    def end_block(self, written: Written) -> bool:
        """Keep what was written, up to a stop token, and say whether one came."""
        while len(self.answer) in written:
            token = written[len(self.answer)]
            if token in self.model.stop_ids:
                return True
            self.answer.append(token)
        return False

    @abstractmethod
    def draft(self, written: Written, offsets: Sequence[int]) -> Row:
        """A row that predicts these open places of the block."""

    @abstractmethod
    def follow(self, written: Written, offsets: Sequence[int]) -> Row:
        """A row that predicts one or more of these places, which directly follow the token written last."""

    def frontier(self, written: Written, offsets: Sequence[int], slot_size: int) -> tuple[Sequence[int], Row]:
        """Those of the open places that the model was trained to predict next, and the row that does."""
        return offsets, self.draft(written, offsets)


class InPlace(Canvas):
    """`full` attention: the whole answer is present, with masks in its open places. No cache is exact."""

    def begin_block(self) -> Program[None]:
        yield from ()

    def draft(self, written: Written, offsets: Sequence[int]) -> Row:
        mask, start = self.model.mask_id, len(self.prompt)
        rest = [written.get(offset, mask) for offset in range(len(self.answer), self.width)]
        return Row((*self.prompt, *self.answer, *rest), tuple([start + offset for offset in offsets]))

    follow = draft


class FillOrder(Canvas):
    """`slots` attention: tokens come in the order of writing; the prompt and finished blocks are cached."""

    def __init__(self, model: Model, prompt: Tokens, width: int) -> None:
        super().__init__(model, prompt, width)
        self._prefix: Prefix | None = None
        self._uncached = Row(prompt, ())

    def begin_block(self) -> Program[None]:
        (remembered,) = yield [Query(self.model, self._uncached)]
        self._prefix = remembered.prefix

    def end_block(self, written: Written) -> bool:
        self._uncached = self._row(written, (), ())
        return super().end_block(written)

    def draft(self, written: Written, offsets: Sequence[int]) -> Row:
        return self._row(written, offsets, range(len(written), len(written) + len(offsets)))

    def follow(self, written: Written, offsets: Sequence[int]) -> Row:
        return self._row(written, (), [len(written) - 1])  # a filled token predicts its successor

    def frontier(self, written: Written, offsets: Sequence[int], slot_size: int) -> tuple[Sequence[int], Row]:
        # Training shows no mask after part of a slot, so a begun slot goes on from its own last token.
        end = self.end(written)
        offsets = [offset for offset in offsets if offset < end]
        if written and (following := next(reversed(written)) + 1) % slot_size and following in offsets:
            return [following], self.follow(written, [following])
        starts = [index for index, offset in enumerate(offsets) if index == 0 or offset % slot_size == 0]
        row = self._row(written, offsets[: starts[-1] + 1], [len(written) + index for index in starts])
        return [offsets[index] for index in starts], row

    def _row(self, written: Written, masked: Sequence[int], scored: Sequence[int]) -> Row:
        tokens = (*written.values(), *[self.model.mask_id] * len(masked))
        positions = tuple(len(self.prompt) + offset for offset in (*written, *masked))
        return Row(tokens, tuple(scored), positions, self._prefix)
