"""The eager twins of a learned drafter's bookkeeping, which also define it."""

import math

import torch
from torch import Tensor

from ..attention import PAGE_TOKENS
from ..norm.reference import norm_forward_reference
from ..sequences.tables import Field, Plan, Setting
from .tables import Ahead, Following, Frontier, Store, Tree


def _segments(start: int, used: int, rows: int, slot: int, position: int, confirmed: int, count: int) -> Tensor:
    if used <= 0:
        used, slot, position, confirmed = rows, -1, 0, rows
    table = [[start, used, slot, position, position, confirmed], [start + used, rows - used, -1, 0, 0, rows - used]]
    return torch.tensor(table[:count])


def follow_step(
    history: Tensor,
    fields: Tensor,
    settings: Tensor,
    plan: Tensor,
    verified: Tensor,
    heads: Tensor | None,
    rows: int,
    ahead: Ahead,
) -> Following:
    """Call it after the commit of a step whose segments were `verified`. `heads` is what `commit_tree` gave."""
    out = Following.empty(len(plan), rows, len(verified), ahead, history.device)
    for tensor in out:
        tensor.zero_()
    out.top_p.fill_(1)
    out.slots.fill_(-1)
    out.sources.copy_(torch.arange(rows))
    each = len(verified) // len(plan)
    for entry, (_, start, allotted) in enumerate(plan.tolist()):
        _, _, slot, position, _, confirmed = verified[entry * each].tolist()
        row = fields[slot].tolist() if slot >= 0 else [0] * len(Field)
        length, limit, used = row[Field.LENGTH], row[Field.LIMIT], row[Field.POSITION] - position
        drafting = position + used + 1 == length and length + 1 < limit
        out.tokens[start : start + used] = history[slot, position + 1 : position + 1 + used]
        if heads is not None and used > confirmed:
            nodes = heads[entry, 1 : used - confirmed + 1] - entry * heads.shape[1]
            out.sources[start + confirmed : start + used] = start + confirmed - 1 + nodes
        out.segments[entry * each :][:each] = _segments(start, used, allotted, slot, position, used, each)
        for index, table in enumerate(out.ahead[:, entry : entry + 1]):
            at = length + ahead.offset + index * ahead.stride
            backed = drafting and at + ahead.rows <= math.ceil((limit - 1) / PAGE_TOKENS) * PAGE_TOKENS
            table.copy_(_segments(entry * ahead.rows, ahead.rows * backed, ahead.rows, slot, at, 1, 1))
        if drafting:
            own = slice(entry * ahead.fan, (entry + 1) * ahead.fan)
            out.slots[entry] = slot
            out.last_rows[own] = start + used - 1
            out.anchors[own] = history[slot, length - 1]
            out.temperature[own] = settings[slot, Setting.TEMPERATURE]
            out.top_k[own] = row[Field.TOP_K]
            out.top_p[own] = settings[slot, Setting.TOP_P]
            out.min_p[own] = settings[slot, Setting.MIN_P]
            out.seeds[own] = row[Field.SEED]
            out.sample_indices[own] = row[Field.SAMPLE_INDEX]
            out.positions[:, own] = length + torch.arange(ahead.depths, device=history.device)[:, None]
    return out


def join_normed(
    tokens: Tensor, table: Tensor, states: Tensor, weights: tuple[Tensor, Tensor], eps: float, zero_centered: bool
) -> Tensor:
    """[rows, 2 * size]: the RMSNorm of each token's row of `table`, beside that of its state. It has no gradient."""
    halves = zip((table[tokens], states), weights, strict=True)
    return torch.cat([norm_forward_reference(x, None, w, len(w), eps, False, zero_centered) for x, w in halves], 1)


def keep_drafts(
    slots: Tensor, columns: list[Tensor], parents: Tensor | None, confidences: Tensor | None, store: Store
) -> None:
    """Replace the drafts of `slots`. A column holds one draft of each entry. By default they are a certain chain."""
    live, count = slots >= 0, len(columns)
    rows = slots[live].long()
    store.tokens[rows], store.confidences[rows] = -1, 0
    store.parents[rows] = -1 if parents is not None else torch.arange(store.parents.shape[1]).to(store.parents) - 1
    if count:
        store.tokens[rows, :count] = torch.stack(columns, 1)[live].int()
        store.confidences[rows, :count] = 1 if confidences is None else confidences[live]
    if parents is not None:
        store.parents[rows, :count] = parents[live]


def recall_drafts(slots: Tensor, store: Store, count: int) -> tuple[Tensor, Tensor]:
    """The tokens and parents of the first `count` drafts of `slots`."""
    tokens, parents = (torch.where(slots[:, None] >= 0, table[slots.long(), :count], -1) for table in store[:2])
    return tokens, parents


def grow_tree(children: Tensor, logprobs: Tensor, anchors: Tensor, tree: Tree | None, nodes: int) -> Frontier:
    """Keep the best `nodes` among a tree and the `children` [entries * fan, fan] of its expanded nodes.

    Without a tree, an entry's first row holds the children of its last token. An older node wins a tie, and then the
    one listed first. A NaN counts as probability 0. No child outscores its parent, so a dropped node is never missed.
    """
    fan = children.shape[1]
    entries, earlier_rows = len(children) // fan, fan if tree is None else 1 + nodes
    out = Frontier.empty(entries, nodes, fan, children.device)
    logprobs = torch.where(logprobs.isnan(), -math.inf, logprobs.clamp(max=0))
    for entry in range(entries):
        candidates: list[tuple[int, int, float]] = []  # token, parent, score
        if tree is not None:
            candidates = [node for node in zip(*(x[entry].tolist() for x in tree[:3]), strict=True) if node[0] >= 0]
        old = len(candidates)
        expanded = [-1] if tree is None else [node for node in tree.expanded[entry].tolist() if node >= 0]
        for row, parent in enumerate(expanded, entry * fan):
            scores = logprobs[row] if tree is None else logprobs[row] + tree.scores[entry, parent]
            candidates += zip(children[row].tolist(), [parent] * fan, scores.tolist(), strict=True)
        order = sorted(range(len(candidates)), key=[-score for _, _, score in candidates].__getitem__)[:nodes]
        best = [candidates[index] for index in order] + [(-1, -1, -math.inf)] * (nodes - len(order))
        tokens, parents, best_scores = zip(*best, strict=True)
        deepest = ([rank for rank, index in enumerate(order) if index >= old] + [-1] * fan)[:fan]
        links = [order.index(parent) if parent >= 0 else -1 for parent in parents]
        for table, values in zip(out.tree, (tokens, links, best_scores, deepest), strict=True):
            table[entry] = torch.tensor(values)
        sources = [entries * earlier_rows + entry, *(entry * earlier_rows + 1 + parent for parent in parents)]
        out.tokens.view(entries, -1)[entry] = torch.tensor([int(anchors[entry * fan]), *tokens]).clamp(min=0)
        out.sources.view(entries, -1)[entry] = torch.tensor(sources)
        out.rows.view(entries, -1)[entry] = entry * (1 + nodes) + 1 + torch.tensor(deepest)
    return out


def share_rows(plan: Tensor, confidences: Tensor, rows: int, count: int) -> Tensor:
    """A plan of `rows` rows in which each entry has one, and up to `count` more for its drafts.

    The rows go to the drafts that are likeliest to be accepted: those with the largest product of their confidence and
    those before them, the earlier entry first among equals.
    """
    slots = plan[:, Plan.SLOT].long()
    survival = confidences[slots, :count]
    survival = torch.where((survival > 0) & (slots[:, None] >= 0), survival.clamp(max=1), 0.0)
    for depth in range(1, count):
        survival[:, depth] *= survival[:, depth - 1]
    best = survival.flatten().argsort(descending=True, stable=True)[: rows - len(plan)]
    counts = 1 + (best // count).bincount(minlength=len(plan))
    return torch.stack([slots, counts.cumsum(0) - counts, counts], 1).int()
