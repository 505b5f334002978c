"""The model work that a search can ask for, and how much of it is done in few forward passes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slotwise.models.attention import Cache, visibility
from slotwise.models.model import Model
from slotwise.models.renderer import Tokens

# A CPU is fastest while activations fit its cache; a GPU needs far more to be busy.
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 4096, 16384
_CACHED_PER_TOKEN = 8  # this many cached tokens count as one, for the keys gathered in each layer
_LOGITS_AT_ONCE = 2**27


@dataclass(frozen=True, eq=False)
class Prefix:
    """The keys and values of tokens that nothing later can change, which holds under causal attention."""

    memory: Tensor  # [tokens, layers, 2, kv_heads, head_dim]


class Row(NamedTuple):
    """One input. Equal rows that are asked for together run once."""

    tokens: Tokens
    scored: tuple[int, ...]  # columns to predict; with none, the row is remembered as a `Prefix`
    positions: tuple[int, ...] | None = None  # by default 0, 1, 2, ...
    prefix: Prefix | None = None


class Query(NamedTuple):
    model: Model
    row: Row
    temperature: float = 0.0
    draws: Sequence[float] = ()  # uniform, one per scored column: the caller's seed decides every sample
    among: Tokens = ()  # predict only these tokens


class Prediction(NamedTuple):
    tokens: list[int]  # per scored column
    confidences: list[float]  # their probabilities at temperature 1
    prefix: Prefix | None = None


@torch.inference_mode()
def answer(queries: Sequence[Query], batch_tokens: int | None = None) -> list[Prediction]:
    askers: dict[tuple, dict[Row, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (model, row, temperature, _, among) in enumerate(queries):
        askers[model, temperature, among, row.prefix is None, not row.scored][row].append(index)

    predictions: dict[int, Prediction] = {}
    for (model, *_), by_row in askers.items():
        budget = batch_tokens or (CPU_BATCH_TOKENS if model.device.type == "cpu" else GPU_BATCH_TOKENS)
        for rows in _batches(list(by_row), budget):
            indices = [index for row in rows for index in by_row[row]]
            logits, cache = _forward(model, rows)
            asked = [queries[index] for index in indices]
            found = _predict(asked, rows, logits) if rows[0].scored else _remember(asked, rows, cache)
            predictions.update(zip(indices, found, strict=True))
    return [predictions[index] for index in range(len(queries))]


def _batches(rows: list[Row], budget: int) -> Iterator[list[Row]]:
    """Batches within the token budget, of which at most a sixteenth is padding."""
    batch: list[Row] = []
    padding = cached = 0
    for row in sorted(rows, key=lambda row: -len(row.tokens)):
        own = len(row.prefix.memory) // _CACHED_PER_TOKEN if row.prefix else 0
        if batch:
            width = len(batch[0].tokens)
            padding += width - len(row.tokens)
            if (len(batch) + 1) * (width + max(cached, own)) > budget or padding > budget // 16:
                yield batch
                batch, padding, cached = [], 0, 0
        batch.append(row)
        cached = max(cached, own)
    yield batch


def _forward(model: Model, rows: Sequence[Row]) -> tuple[Tensor, Cache]:
    width = len(rows[0].tokens)
    tokens, positions = np.zeros((len(rows), width), np.int64), np.tile(np.arange(width), (len(rows), 1))
    for index, row in enumerate(rows):
        tokens[index, : len(row.tokens)] = row.tokens
        if row.positions is not None:
            positions[index, : len(row.tokens)] = row.positions
    real = np.arange(width) < np.array([[len(row.tokens)] for row in rows])
    scored_rows = np.repeat(np.arange(len(rows)), [len(row.scored) for row in rows])
    scored_columns = np.fromiter(itertools.chain.from_iterable(row.scored for row in rows), np.int64)

    cache = Cache(keep=not rows[0].scored)
    if rows[0].prefix is not None:
        owners: dict[Prefix | None, int] = {}
        owner = [owners.setdefault(row.prefix, len(owners)) for row in rows]
        cache = Cache.of([prefix.memory for prefix in owners if prefix], owner, cache.keep)

    def send(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(model.device)

    visible = visibility(model.card.attention, send(real))
    return model.forward(
        send(tokens), send(positions), visible, (send(scored_rows), send(scored_columns)), cache
    ), cache


def _remember(queries: Sequence[Query], rows: Sequence[Row], cache: Cache) -> list[Prediction]:
    prefixes = {}
    for row, memory in zip(rows, cache.kept(), strict=True):
        earlier = [row.prefix.memory] if row.prefix else []
        prefixes[row] = Prefix(torch.cat([*earlier, memory[: len(row.tokens)]]))
    return [Prediction([], [], prefixes[query.row]) for query in queries]


def _predict(queries: Sequence[Query], rows: Sequence[Row], logits: Tensor) -> list[Prediction]:
    """logits: [the rows' scored columns, vocab]. The queries share model, temperature and `among`."""
    model, _, temperature, _, among = queries[0]
    if among:
        logits = logits[:, list(among)]
    else:
        logits[:, model.mask_id] = -torch.inf  # a predicted mask would leave its place open for ever

    starts = dict(zip(rows, itertools.accumulate((len(row.scored) for row in rows), initial=0), strict=False))
    places: list[int] = []
    for query in queries:
        start = starts[query.row]
        places += range(start, start + len(query.row.scored))
    draws = [draw for query in queries for draw in query.draws]
    tokens: list[int] = []
    confidences: list[float] = []
    chunk = _LOGITS_AT_ONCE // logits.shape[1]
    for start in range(0, len(places), chunk):
        scores = logits[places[start : start + chunk]].float()
        chosen = (
            _sample(scores / temperature, draws[start : start + chunk])
            if temperature
            else scores.argmax(1, keepdim=True)
        )
        tokens += chosen[:, 0].tolist()
        confidences += scores.softmax(1).gather(1, chosen)[:, 0].tolist()

    tokens = [among[token] for token in tokens] if among else tokens
    ends = itertools.accumulate((len(query.row.scored) for query in queries), initial=0)
    return [Prediction(tokens[a:b], confidences[a:b]) for a, b in itertools.pairwise(ends)]


def _sample(scores: Tensor, draws: Sequence[float]) -> Tensor:
    """[k, 1], by inverting each row's distribution function at its draw."""
    cumulative = scores.softmax(1).cumsum(1)
    # In (0, total], so that a token of probability 0 is never found.
    points = torch.tensor([1 - draw for draw in draws], device=scores.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)
