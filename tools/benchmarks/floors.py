"""The bytes and FLOPs that no implementation can avoid, and the rates at which this GPU gets through them."""

from typing import NamedTuple

import torch

from .inputs import random
from .sizes import ATTENTION, FFN, HIDDEN, VOCAB, Engine, Load, Pack, Shape, Step
from .timing import Subject, replayed

COPIED_BYTES, PRODUCT = 1 << 30, (8192, 2048, 8192)


class Floor(NamedTuple):
    nbytes: float = 0
    flops: float = 0


def copy() -> Subject:
    source, target = random(2, COPIED_BYTES // 2)
    return replayed(lambda: torch.neg(source, out=target)[:1])


def product() -> Subject:
    rows, n, k = PRODUCT
    x, weight = random(rows, k), random(n, k)
    return replayed(lambda: (x @ weight.T)[:1])


def _recurrence_flops(shape: Shape) -> int:
    """Of one token, taken by itself."""
    return (4 * shape.M + 3) * shape.state


def _weights(pattern: str, shape: Shape) -> int:
    heads, groups, width = ATTENTION
    columns = {"M": sum(shape.widths) + shape.widths[0], "-": 3 * FFN, "*": 2 * (heads + groups) * width}
    return HIDDEN * sum(map(columns.get, pattern))


def step(work: Step) -> Floor:
    """The state is read once, in 16 bits."""
    shape, rows = work.shape, work.requests * work.tokens
    weights = _weights("M", shape) if work.scope == "mixer" else 0
    values = work.requests * shape.state + (weights or rows * (sum(shape.widths) + shape.widths[0]))
    return Floor(2 * values, rows * (_recurrence_flops(shape) + 2 * weights))


def prefill(pack: Pack) -> Floor:
    tokens, shape = sum(pack.lengths), pack.shape
    return Floor(2 * tokens * (sum(shape.widths) + shape.widths[0]), tokens * _recurrence_flops(shape))


def train(pack: Pack) -> Floor:
    """The input is read twice and its gradient written. The output is written and its gradient read."""
    forward = prefill(pack)
    return Floor(2 * forward.nbytes + 2 * sum(pack.lengths) * sum(pack.shape.widths), 3 * forward.flops)


def gemm(rows: int, n: int, k: int) -> Floor:
    return Floor(2 * (rows * k + n * k + rows * n), 2 * rows * n * k)


def attention(work: str, sequences: int, keys: int) -> Floor:
    heads, groups, width = ATTENTION
    pairs = {"decode": keys, "prefill": keys**2 / 2, "training": 3 * keys**2 / 2}[work]
    return Floor(4 * sequences * keys * groups * width, 4 * sequences * pairs * heads * width)


def engine_step(engine: Engine, load: Load) -> Floor:
    """The weights and states are read once, and a head's weights and the output layer again for each draft."""
    head = _weights("*-", Shape()) + 2 * HIDDEN**2 + VOCAB * HIDDEN
    body, rows = _weights(engine.pattern, Shape()), load.requests * (1 + engine.drafts)
    states = load.requests * engine.pattern.count("M") * Shape().state
    products = (rows + load.joining) * body + rows * VOCAB * HIDDEN + load.requests * engine.drafts * head
    return Floor(2 * (body + VOCAB * HIDDEN + engine.drafts * head + states), 2 * products)


def train_step(pattern: str, rows: int, length: int) -> Floor:
    token = 6 * (_weights(pattern, Shape()) + VOCAB * HIDDEN) + 3 * pattern.count("M") * _recurrence_flops(Shape())
    return Floor(flops=rows * length * token + pattern.count("*") * attention("training", rows, length).flops)
