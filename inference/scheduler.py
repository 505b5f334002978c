"""Searches are generators that yield queries and are sent the predictions, so many can share a batch."""

import itertools
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import TypeVar

from slotwise.inference.passes import answer
from slotwise.inference.queries import Prediction, Query

T = TypeVar("T")
Program = Generator[list[Query], list[Prediction], T]

_IDLE_SECONDS = 0.002


def together(programs: Sequence[Program[T]]) -> Program[list[T]]:
    """Run programs side by side, so that each round of their queries is one batch."""
    results: dict[int, T] = {}
    replies: dict[int, list[Prediction] | None] = dict.fromkeys(range(len(programs)))
    while True:
        waiting = {}
        for index, reply in replies.items():
            try:
                waiting[index] = programs[index].send(reply)  # type: ignore[arg-type]  # None starts one
            except StopIteration as stop:
                results[index] = stop.value
        if not waiting:
            return [results[index] for index in range(len(programs))]
        predictions = iter((yield [query for queries in waiting.values() for query in queries]))
        replies = {
            index: list(itertools.islice(predictions, len(queries))) for index, queries in waiting.items()
        }


def awaited(futures: Sequence[Future[T]]) -> Program[list[T]]:
    """The results of work in other threads. It asks for nothing meanwhile, so other programs go on."""
    try:
        for future in futures:
            while not future.done():
                yield []
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def metered(program: Program[T]) -> Program[tuple[T, int]]:
    """The program's result, and the tokens that it would send through networks if it ran alone."""
    tokens = 0
    try:
        queries = next(program)
        while True:
            rows = {query.row for query in queries}
            tokens += sum(len(row.tokens) * (2 if row.unguided else 1) for row in rows)
            queries = program.send((yield queries))
    except StopIteration as stop:
        return stop.value, tokens


def run(
    programs: Iterable[Program[T]], at_once: int, batch_tokens: int | None = None
) -> Iterator[tuple[int, T]]:
    """Each program's index and result, as it ends. A new program starts whenever one ends."""
    pending = enumerate(programs)
    ended: list[tuple[int, T]] = []

    def lane() -> Program[None]:
        for index, program in pending:
            ended.append((index, (yield from program)))

    lanes = together([lane() for _ in range(at_once)])
    with closing(lanes):
        predictions = None
        while True:
            try:
                queries = lanes.send(predictions)  # type: ignore[arg-type]  # None starts it
            except StopIteration:
                return
            finally:  # what has ended is not lost to another program's error
                yield from ended
                ended.clear()
            if not queries:  # all are waiting for other threads
                time.sleep(_IDLE_SECONDS)
            predictions = answer(queries, batch_tokens)
