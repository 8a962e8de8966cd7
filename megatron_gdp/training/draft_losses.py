"""The losses of the draft heads. Each is a sum over a micro-batch, on the scale of one term a token."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..layers import PassContext
from ..layers.drafts import MTP, Branches, DSpark, Eagle
from ..layers.stack import Features
from ..layers.weights import has_main_grad
from ..models import GDPModel
from ..ops.batch import Batch
from ..ops.gemm import linear
from ..ops.logprobs import IGNORED_TARGET, token_logprobs
from .batches import MicroBatch

MAX_LOGITS = 1 << 27  # more than this many are made in pieces, and made again in the backward
MTP_ACCURACY_ROWS = 1024
UNROLL_DECAY = 0.8
LABEL_WEIGHT, DISTANCE_WEIGHT = 0.1, 0.9


class Lines(NamedTuple):
    """A micro-batch on the device: lines of `length` tokens end to end, which no sequence crosses."""

    tokens: Tensor  # [rows]
    first: Tensor  # [lines, length]: the column at which each token's sequence starts
    reach: Tensor  # [rows]: how many tokens follow each in its sequence
    batch: Batch
    length: int

    @classmethod
    def of(cls, batch: MicroBatch, length: int, device: torch.device) -> "Lines":
        rows, offsets = np.arange(batch.tokens.numel()), batch.offsets.numpy()
        first = np.repeat(offsets[:-1] % length, np.diff(offsets))
        ends = np.flatnonzero(batch.labels.numpy() == IGNORED_TARGET)
        reach = np.repeat(ends, np.diff(ends, prepend=-1)) - rows
        table = torch.from_numpy(np.stack([batch.tokens.numpy()[0], first, reach])).to(device)
        return cls(
            table[0], table[1].view(-1, length), table[2], Batch.packed(batch.offsets, len(rows), device), length
        )


class Score(NamedTuple):
    """Sums for the log, each fp32 [depths]."""

    loss: Tensor
    targets: Tensor
    agreed: Tensor  # drafts that are the target's most likely token
    compared: Tensor

    @classmethod
    def of(cls, losses: Tensor, agreed: Tensor, valid: Tensor) -> "Score":
        """From [depths, rows]. The loss keeps its graph."""
        count = valid.sum(1).float()
        return cls(losses.where(valid, 0).sum(1), count, (agreed & valid).sum(1).float(), count)


def _logits(model: GDPModel, hidden: Tensor) -> Tensor:
    return linear(hidden, model.output_weight)[:, : model.model_config.vocab_size]


def _in_pieces(model: GDPModel, compute: Callable[..., tuple[Tensor, ...]], *rows: Tensor) -> tuple[Tensor, ...]:
    size = MAX_LOGITS // model.model_config.padded_vocab_size
    if len(rows[0]) <= size:
        return compute(*rows)
    pieces = zip(*(tensor.split(size) for tensor in rows), strict=True)
    results = [checkpoint(compute, *piece, use_reentrant=False) for piece in pieces]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def next_token_loss(model: GDPModel, hidden: Tensor, lines: Lines, ahead: int) -> Tensor:
    """Cross-entropy of each row against the token `ahead` of it."""
    targets, weight = lines.tokens.roll(-ahead).masked_fill(lines.reach < ahead, IGNORED_TARGET), model.output_weight
    size = model.model_config.vocab_size
    return -token_logprobs(hidden, weight, targets, vocab_size=size, accumulate_main_grad=has_main_grad(weight)).sum()


def mtp_rows(head: MTP, features: Features, embedded: Tensor, lines: Lines) -> list[Tensor]:
    """Row t of depth k, from 1, has read token t + k and predicts the next."""
    state, context, outputs = head.read(features), PassContext(lines.batch), []
    for depth in range(len(head.layers)):
        state = head(embedded.roll(-depth - 1, 0), state, context, depth)
        outputs.append(head.readout(state, depth))
    return outputs


def mtp_loss(model: GDPModel, features: Features, embedded: Tensor, lines: Lines) -> tuple[Tensor, Score]:
    """The mean over the depths of their cross-entropy against the text."""
    # The loss makes no whole row of logits, so accuracy costs a product of its own, and takes a sample.
    stride, sums = -(-len(embedded) // MTP_ACCURACY_ROWS), []
    for depth, hidden in enumerate(mtp_rows(model.mtp, features, embedded, lines), 1):
        loss = next_token_loss(model, hidden, lines, depth + 1)
        with torch.no_grad():
            both = torch.cat([hidden[::stride], features.hidden.roll(-depth, 0)[::stride]])
            drafted, picked = _logits(model, both).argmax(1).chunk(2)
            valid = lines.reach > depth
            counts = valid.sum(), ((drafted == picked) & valid[::stride]).sum(), valid[::stride].sum()
        sums.append(torch.stack([loss, *counts]))
    score = Score(*torch.stack(sums, 1))
    return score.loss.mean(), score


def unrolled_rows(head: MTP | Eagle, features: Features, embedded: Tensor, lines: Lines, steps: int) -> list[Tensor]:
    """Row t of step k, from 1, is the kth draft after token t + 1, had those before it been the text's tokens."""
    fork = torch.arange(1, lines.length + 1, device=embedded.device).expand_as(lines.first)
    state, branches, outputs = head.read(features), Branches(lines.batch, lines.length, lines.first, fork), []
    for step in range(1, steps + 1):
        state = head(embedded.roll(-step, 0), state, branches)
        outputs.append(head.readout(state))
    return outputs


def _against_target(model: GDPModel, hidden: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    drafted, wanted = _logits(model, hidden), _logits(model, teacher)
    losses = -(wanted.softmax(1, dtype=torch.float32) * drafted.log_softmax(1, dtype=torch.float32)).sum(1)
    return losses, drafted.argmax(1) == wanted.argmax(1)


def unrolled_loss(
    model: GDPModel, head: MTP | Eagle, features: Features, embedded: Tensor, lines: Lines, steps: int
) -> tuple[Tensor, Score]:
    """Cross-entropy against the target's distribution, with less weight on later steps."""
    hidden = torch.cat(unrolled_rows(head, features, embedded, lines, steps))
    teacher = torch.cat([features.hidden.roll(-step, 0) for step in range(1, steps + 1)])
    losses, agreed = _in_pieces(model, functools.partial(_against_target, model), hidden, teacher)
    depths = torch.arange(steps, device=hidden.device)
    score = Score.of(losses.view(steps, -1), agreed.view(steps, -1), lines.reach > depths[:, None] + 1)
    weights = UNROLL_DECAY**depths
    return (score.loss * weights).sum() / weights.sum(), score


def sample_anchors(lines: Lines, count: int, seed: int, first_row: int) -> Tensor:
    """Columns [lines, count], one from each equal part of a line. They follow from the seed and the line's number."""
    bounds = np.arange(count + 1) * lines.length // count
    numbers = range(first_row, first_row + len(lines.first))
    columns = np.stack([np.random.default_rng([seed, number]).integers(bounds[:-1], bounds[1:]) for number in numbers])
    return torch.from_numpy(columns).to(lines.tokens.device, non_blocking=True)


def _row_numbers(lines: Lines, anchors: Tensor) -> Tensor:
    return (anchors + torch.arange(len(anchors), device=anchors.device)[:, None] * lines.length).flatten()


def dspark_rows(head: DSpark, features: Features, embedded: Tensor, lines: Lines, anchors: Tensor) -> Tensor:
    """The block that each anchor would start as the last token of its sequence, [anchors * block_size, hidden]."""
    branches = Branches(lines.batch, lines.length, lines.first.gather(1, anchors), anchors)
    assert features.auxiliary is not None
    head.write(features.auxiliary, branches)
    return head.block(embedded[_row_numbers(lines, anchors)], branches)


def _block_terms(
    model: GDPModel, head: DSpark, hidden: Tensor, teacher: Tensor, previous: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    drafted = head.markov(linear(hidden, model.output_weight), previous)[:, : model.model_config.vocab_size]
    wanted, logprobs = _logits(model, teacher), drafted.log_softmax(1, dtype=torch.float32)
    distance = (logprobs.exp() - wanted.softmax(1, dtype=torch.float32)).abs().sum(1)
    return F.nll_loss(logprobs, labels, reduction="none"), distance, drafted.argmax(1) == wanted.argmax(1)


def dspark_loss(
    model: GDPModel, head: DSpark, features: Features, embedded: Tensor, lines: Lines, anchors: Tensor
) -> tuple[Tensor, Score]:
    """Cross-entropy against the text, distance from the target's distribution, and the confidence head's error."""
    hidden, size, total = dspark_rows(head, features, embedded, lines, anchors), head.block_size, len(embedded)
    starts, depths = _row_numbers(lines, anchors), torch.arange(size, device=hidden.device)
    # Only what has no gradient is gathered.
    rows = (starts[:, None] + depths).flatten() % total
    previous, labels = lines.tokens[rows], lines.tokens[(rows + 1) % total]
    terms = functools.partial(_block_terms, model, head)
    entropy, distance, agreed = _in_pieces(model, terms, hidden, features.hidden[rows], previous, labels)
    chance = (1 - distance.detach() / 2).clamp(0, 1)
    doubt = F.binary_cross_entropy_with_logits(head.confidence_logits(hidden, previous), chance, reduction="none")
    losses = LABEL_WEIGHT * entropy + DISTANCE_WEIGHT * distance + doubt
    score = Score.of(losses.view(-1, size).T, agreed.view(-1, size).T, lines.reach[starts] > depths[:, None])
    weights = (-depths / size).exp()
    return (score.loss * weights).sum() / weights.sum() * (total / len(starts)), score
