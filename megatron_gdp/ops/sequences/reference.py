"""The eager twins of the step's bookkeeping."""

import itertools

import torch
from torch import Tensor

from ..batch import Column
from ..logprobs.reference import ordered
from ..paths.reference import drafts_to, pack_route, trace
from .tables import Committed, Field, Layout, Result, Setting, result_columns, segments_per_entry


def _prune(drafts: list[int], parents: list[int] | None, vocab_size: int, tree: bool) -> list[tuple[int, int]]:
    """The token and the parent of each draft that is valid, like all its ancestors."""
    kept: list[tuple[int, int]] = []
    places = {-1: -1}
    for index, token in enumerate(drafts):
        parent = index - 1 if parents is None else parents[index]
        if 0 <= token < vocab_size and parent in places and (tree or parent == index - 1):
            places[index] = len(kept)
            kept.append((token, places[parent]))
    return kept


def _routes(paths: Tensor | None, segment: int, drafts: int) -> list[list[int]]:
    """For each head row of an entry, the drafts that lead to it."""
    if paths is None:
        return [list(range(depth)) for depth in range(drafts + 1)]
    return [[], *map(drafts_to, paths[segment, :drafts].tolist())]


def _padding(start: int, count: int) -> list[int]:
    return [start, count, -1, 0, 0, count]


def lay_out(
    history: Tensor,
    fields: Tensor,
    settings: Tensor,
    plan: Tensor,
    rows: int,
    vocab_size: int,
    drafts: Tensor | None,
    parents: Tensor | None,
    tree: bool = False,
) -> Layout:
    width = 1 if drafts is None else 1 + drafts.shape[1]
    layout = Layout.empty(len(plan), rows, width, history.device, tree)
    for tensor in layout:
        if tensor is not None:
            tensor.zero_()
    if layout.paths is not None:
        layout.paths[:] = torch.tensor(trace([]))
    layout.top_p.fill_(1)
    layout.logprob_temperature.fill_(1)
    segments = []
    for entry, (slot, start, allotted) in enumerate(plan.tolist()):
        row = fields[slot].tolist() if slot >= 0 else [0] * len(Field)
        length, limit, position, settled, seed, top_k, sample_index, _ = row
        if length >= limit:
            segments += [_padding(start, allotted), _padding(start + allotted, 0)][: segments_per_entry(width)]
            continue
        tokens = history[slot, position : min(length, position + allotted)].tolist()
        confirmed = len(tokens)
        if position + confirmed == length:
            if drafts is not None:
                links = None if parents is None else parents[entry].tolist()
                room = min(allotted - confirmed, limit - length - 1)
                nodes = _prune(drafts[entry].tolist(), links, vocab_size, tree)[:room]
                tokens += [token for token, _ in nodes]
                if layout.paths is not None:
                    layout.paths[len(segments)] = torch.tensor(trace([parent for _, parent in nodes]))
            picks = 1 + len(tokens) - confirmed
            head, routes = slice(entry * width, entry * width + picks), _routes(layout.paths, len(segments), picks - 1)
            layout.picks[entry] = picks
            layout.head_rows[head] = start + confirmed - 1 + torch.arange(picks)
            layout.positions[head] = torch.tensor([length + len(route) for route in routes])
            layout.seeds[head] = seed
            layout.sample_indices[head] = sample_index
            layout.top_k[head] = top_k
            layout.temperature[head] = settings[slot, Setting.TEMPERATURE]
            layout.top_p[head] = settings[slot, Setting.TOP_P]
            layout.min_p[head] = settings[slot, Setting.MIN_P]
            layout.logprob_temperature[head] = settings[slot, Setting.LOGPROB_TEMPERATURE]
        count = len(tokens)
        layout.tokens[start : start + count] = torch.tensor(tokens)
        used = [start, count, slot, position, settled, confirmed]
        segments += [used, _padding(start + count, allotted - count)][: segments_per_entry(width)]
    layout.segments.copy_(torch.tensor(segments))
    return layout


def penalize(
    logits: Tensor,
    history: Tensor,
    fields: Tensor,
    settings: Tensor,
    tokens: Tensor,
    segments: Tensor,
    picks: Tensor,
    paths: Tensor | None = None,
) -> Tensor:
    width, vocab_size = len(logits) // len(picks), logits.shape[1]
    results = ordered(logits)
    for entry, segment in enumerate(segments[:: segments_per_entry(width)].tolist()):
        slot, first_draft = segment[Column.SLOT], segment[Column.START] + segment[Column.CONFIRMED]
        repetition, presence, frequency = settings[slot, Setting.REPETITION_PENALTY :]
        if repetition == 1 and presence == 0 and frequency == 0:
            continue
        needed = int(picks[entry])
        for row, route in enumerate(_routes(paths, entry * segments_per_entry(width), max(needed - 1, 0))[:needed]):
            prefix = torch.cat([history[slot, : fields[slot, Field.LENGTH]], tokens[first_draft:][route]])
            counts = prefix[fields[slot, Field.PROMPT_LENGTH] :].bincount(minlength=vocab_size)
            values = results[entry * width + row]
            values[prefix] = torch.where(values > 0, values / repetition, values * repetition)[prefix]
            values -= torch.where(counts > 0, counts.float() * frequency + presence, 0.0)
            top = values.max() + 0.0
            values -= torch.where(top.isfinite(), top, 0.0)
    return results.to(logits.dtype)


def commit_paths(
    history: Tensor,
    fields: Tensor,
    tokens: Tensor,
    segments: Tensor,
    picks: Tensor,
    picked: Tensor,
    logprobs: Tensor,
    paths: Tensor | None,
) -> Committed:
    width, stride = len(picked) // len(picks), len(segments) // len(picks)
    results, moves = history.new_zeros((len(picks), result_columns(width))), []
    heads = (torch.arange(len(picks), device=picks.device) * width)[:, None].repeat(1, width)
    for entry, (start, count, slot, position, _, confirmed) in enumerate(segments[::stride].tolist()):
        drafts, choices = tokens[start + confirmed : start + count].tolist(), picked[entry * width :][:width].tolist()
        right = [
            route
            for route in _routes(paths, entry * stride, len(drafts))
            if all(drafts[draft] == choices[1 + parent] for parent, draft in itertools.pairwise([-1, *route]))
        ]
        accepted, settled = max(right, key=len), position + confirmed
        moves.append([slot, settled, pack_route(accepted), len(accepted)])
        if slot < 0:
            continue
        fields[slot, Field.SETTLED] = settled
        fields[slot, Field.POSITION] = settled + len(accepted)
        if picks[entry]:
            emitted = len(accepted) + 1
            head = heads[entry, :emitted].add_(heads.new_tensor([-1, *accepted]) + 1)
            fields[slot, Field.LENGTH] = settled + emitted
            history[slot, settled : settled + emitted] = picked[head]
            results[entry, Result.EMITTED] = emitted
            results[entry, Result.DRAFTED] = len(drafts)
            results[entry, Result.TOKENS :][:emitted] = picked[head]
            results[entry, Result.TOKENS + width :][:emitted] = logprobs[head].view(torch.int32)
    return Committed(results, heads, history.new_tensor(moves))


def commit(
    history: Tensor, fields: Tensor, tokens: Tensor, segments: Tensor, picks: Tensor, picked: Tensor, logprobs: Tensor
) -> Tensor:
    return commit_paths(history, fields, tokens, segments, picks, picked, logprobs, None).results
