"""The eager twins of the step's bookkeeping."""

import torch
from torch import Tensor

from ..batch import Column
from ..logprobs.reference import ordered
from .tables import Field, Layout, Result, Setting, result_columns, segments_per_entry


def _leading_chain(drafts: list[int], parents: list[int] | None, vocab_size: int) -> list[int]:
    for index, token in enumerate(drafts):
        if not 0 <= token < vocab_size or (parents is not None and parents[index] != index - 1):
            return drafts[:index]
    return drafts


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
) -> Layout:
    width = 1 if drafts is None else 1 + drafts.shape[1]
    layout = Layout.empty(len(plan), rows, width, history.device)
    for tensor in layout:
        tensor.zero_()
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
                tokens += _leading_chain(drafts[entry].tolist(), links, vocab_size)[:room]
            picks = 1 + len(tokens) - confirmed
            head, depths = slice(entry * width, entry * width + picks), torch.arange(picks)
            layout.picks[entry] = picks
            layout.head_rows[head] = start + confirmed - 1 + depths
            layout.positions[head] = length + depths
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
    logits: Tensor, history: Tensor, fields: Tensor, settings: Tensor, tokens: Tensor, segments: Tensor, picks: Tensor
) -> Tensor:
    width, vocab_size = len(logits) // len(picks), logits.shape[1]
    results = ordered(logits)
    for entry, segment in enumerate(segments[:: segments_per_entry(width)].tolist()):
        slot, first_draft = segment[Column.SLOT], segment[Column.START] + segment[Column.CONFIRMED]
        repetition, presence, frequency = settings[slot, Setting.REPETITION_PENALTY :]
        if repetition == 1 and presence == 0 and frequency == 0:
            continue
        for depth in range(int(picks[entry])):
            prefix = torch.cat([history[slot, : fields[slot, Field.LENGTH]], tokens[first_draft : first_draft + depth]])
            counts = prefix[fields[slot, Field.PROMPT_LENGTH] :].bincount(minlength=vocab_size)
            values = results[entry * width + depth]
            values[prefix] = torch.where(values > 0, values / repetition, values * repetition)[prefix]
            values -= torch.where(counts > 0, counts.float() * frequency + presence, 0.0)
            top = values.max() + 0.0
            values -= torch.where(top.isfinite(), top, 0.0)
    return results.to(logits.dtype)


def commit(
    history: Tensor, fields: Tensor, tokens: Tensor, segments: Tensor, picks: Tensor, picked: Tensor, logprobs: Tensor
) -> Tensor:
    width = len(picked) // len(picks)
    results = history.new_zeros((len(picks), result_columns(width)))
    for entry, (start, count, slot, position, _, confirmed) in enumerate(
        segments[:: segments_per_entry(width)].tolist()
    ):
        if slot < 0:
            continue
        head = slice(entry * width, (entry + 1) * width)
        drafts, choices = tokens[start + confirmed : start + count].tolist(), picked[head].tolist()
        accepted = 0
        while accepted < len(drafts) and drafts[accepted] == choices[accepted]:
            accepted += 1
        settled = position + confirmed
        fields[slot, Field.SETTLED] = settled
        fields[slot, Field.POSITION] = settled + accepted
        if picks[entry]:
            emitted = accepted + 1
            fields[slot, Field.LENGTH] = settled + emitted
            history[slot, settled : settled + emitted] = picked[head][:emitted]
            results[entry, Result.EMITTED] = emitted
            results[entry, Result.DRAFTED] = len(drafts)
            results[entry, Result.TOKENS :][:emitted] = picked[head][:emitted]
            results[entry, Result.TOKENS + width :][:emitted] = logprobs[head][:emitted].view(torch.int32)
    return results
