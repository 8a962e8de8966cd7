import math
from collections import Counter

import pytest
import torch

from megatron_gdp.inference.sampling_params import SamplingParams
from megatron_gdp.inference.settings import slot_rows
from megatron_gdp.ops.sequences import lay_out_step, penalize_step

WIDTH = 4


def penalized(logits, vocab_size, requests):
    """A decode step over (prompt, output, drafts, penalties), in slots that run backwards."""
    capacity = max(len(prompt) + len(output) for prompt, output, _, _ in requests) + WIDTH + 1
    history, rows = [], []
    for prompt, output, _, penalties in reversed(requests):
        length = len(prompt) + len(output)
        history.append(prompt + output + [3] * (capacity - length))  # stale tokens follow
        place = {"prompt_length": len(prompt), "length": length, "limit": capacity, "position": length - 1}
        rows.append(slot_rows(SamplingParams(**penalties), **place, seed=0, sample_index=0, vocab_size=vocab_size))
    plan = [(len(requests) - 1 - entry, entry * WIDTH, WIDTH) for entry in range(len(requests))]
    history, plan, drafts = (
        torch.tensor(values, dtype=torch.int32, device=logits.device)
        for values in (history, plan, [request[2] for request in requests])
    )
    tables = history, *(torch.tensor(values, device=logits.device) for values in zip(*rows, strict=True))
    return penalize_step(logits, *tables, lay_out_step(*tables, plan, len(logits), vocab_size, drafts), vocab_size)


def definition(logits, prompt, output, repetition_penalty=1, presence_penalty=0, frequency_penalty=0):
    values = logits.tolist()
    for token in {*prompt, *output}:
        values[token] *= 1 / repetition_penalty if values[token] > 0 else repetition_penalty
    for token, count in Counter(output).items():
        values[token] -= presence_penalty + frequency_penalty * count
    return torch.tensor(values, dtype=torch.float64) - max(values)


def test_each_row_counts_its_own_prefix(kernel_device):
    logits = torch.tensor([[4.0, -4.0, 2.0, 1.0, 0.0, math.nan]] * 12, device=kernel_device).bfloat16()
    sequence = [0, 0, 1], [2, 2], [2, 0, 3]
    kinds = [{"repetition_penalty": 2}, {"presence_penalty": 0.5}, {"frequency_penalty": 0.5}]
    rows = penalized(logits, 5, [(*sequence, kind) for kind in kinds])
    assert (rows - rows[:, 4:])[:, :4].tolist() == [
        *[[2, -8, 1, 1]] * 3,
        [2, -8, 1, 0.5],
        *[[4, -4, 1.5, 1]] * 2,
        [3.5, -4, 1.5, 1],
        [3.5, -4, 1.5, 0.5],
        [4, -4, 1, 1],
        [4, -4, 0.5, 1],
        [3.5, -4, 0.5, 1],
        [3.5, -4, 0.5, 0.5],
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_match_float64_to_a_rounding_of_their_distance_from_the_top(device, dtype):
    def tokens(count):
        return (torch.rand(count) ** 3 * 2500).long().tolist()

    kinds = [
        {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.01},
        {"repetition_penalty": 0.7},
        {"presence_penalty": -2, "frequency_penalty": -0.03},
    ]
    requests = [(tokens(1500), tokens(1500), tokens(3), kind) for kind in kinds]
    logits = (20 + 8 * torch.randn(12, 2560, device=device)).to(dtype)
    for row, got in enumerate(penalized(logits, 2500, requests).cpu()):
        prompt, output, drafts, kind = requests[row // WIDTH]
        wanted = definition(logits[row, :2500], prompt, output + drafts[: row % WIDTH], **kind)
        torch.testing.assert_close(got.double(), wanted, rtol=torch.finfo(dtype).eps / 2, atol=2e-5)


def test_a_penalty_finer_than_the_logits_still_breaks_a_tie(kernel_device):
    logits = torch.full((4, 8), 30.0, dtype=torch.bfloat16, device=kernel_device)  # the next value is 0.125 away
    rows = penalized(logits, 8, [([5], [0], [1, 2, -1], {"frequency_penalty": 0.001})])
    assert rows[:3].argmax(1).tolist() == [1, 2, 3]


def test_rows_without_penalties_keep_their_bits(kernel_device):
    logits = 5 * torch.randn(8, 300, device=kernel_device).bfloat16()
    sequence = [1, 2], [3, 3], [4, 5, 6]
    rows = penalized(logits, 300, [(*sequence, {"presence_penalty": 1}), (*sequence, {})])
    assert torch.equal(rows[WIDTH:].view(torch.int16), logits[WIDTH:].view(torch.int16))
