import dataclasses
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from megatron_gdp.ops import AttentionCache, AttentionShape, Batch, attention_core
from megatron_gdp.ops.attention import PAGE_TOKENS, HeadNorm, rotary_steps

SHAPE = AttentionShape(4, 2, 32)
GATED = AttentionShape(6, 2, 40, gated=True)


def projection(shape, rows, device, dtype=torch.bfloat16):
    return torch.randn(rows, shape.projection_width, device=device).to(dtype)


def frequencies(pairs):
    return 1e4 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)


def options(shape, device, pairs=0, norm=False, dtype=torch.bfloat16):
    weights = [(0.2 * torch.randn(shape.head_dim, device=device) + (not shape.gated)).to(dtype) for _ in range(2)]
    return {
        "rotary": rotary_steps(frequencies(pairs)).to(device) if pairs else None,
        "norm": HeadNorm(*weights, 1e-6, zero_centered=shape.gated) if norm else None,
    }


def whole(x, shape, **more):
    return attention_core(x, shape, Batch.uniform(1, len(x), x.device), **more)


def rotated(x, positions, pairs):
    angles = (positions[:, None] * frequencies(pairs).to(x.device))[:, None]
    z = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([z.real, z.imag, x[..., 2 * pairs :]], -1)


def definition(x, shape, pairs, *gains):
    members = shape.heads // shape.groups
    heads = x.view(len(x), shape.groups, -1, shape.head_dim)
    q, k, v = heads[:, :, :members].flatten(1, 2), heads[:, :, -2], heads[:, :, -1]
    if gains:
        q, k = (F.rms_norm(t, t.shape[-1:], w + shape.gated, 1e-6) for t, w in zip((q, k), gains, strict=True))
    if pairs:
        q, k = (rotated(t, torch.arange(len(x), device=x.device), pairs) for t in (q, k))
    out = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in (q, k, v)), is_causal=True, enable_gqa=True)
    out = out.transpose(0, 1).flatten(1)
    return out * heads[:, :, members:-2].flatten(1).sigmoid() if shape.gated else out


def same(a, b):
    return torch.equal(a.view(torch.int16), b.view(torch.int16))


class Pages:
    """Slots on shuffled pages that start as NaN."""

    def __init__(self, shape, slots, tokens, max_step, device, **more):
        width = tokens // PAGE_TOKENS + 2
        self.shape, self.max_step, self.more = shape, max_step, more
        self.table = torch.randperm(slots * width).view(slots, width).int().to(device)
        self.cache = AttentionCache.allocate(shape, slots * width, torch.bfloat16, device)
        for pool in self.cache.tensors():
            pool.fill_(math.nan)

    def run(self, parts):
        """Each part is (slot, position, confirmed, rows)."""
        counts = [len(part[3]) for part in parts]
        table = [
            (start, len(rows), slot, position, position, confirmed)
            for start, (slot, position, confirmed, rows) in zip(itertools.accumulate([0, *counts]), parts, strict=False)
        ]
        segments = torch.tensor(table, dtype=torch.int32, device=self.table.device)
        batch = Batch(segments, self.max_step, max(counts) > self.max_step, self.table)
        x = torch.cat([part[3] for part in parts])
        return attention_core(x, self.shape, batch, self.cache, **self.more).split(counts)


@pytest.mark.parametrize(
    ("shape", "pairs", "norm", "dtype"),
    [
        (SHAPE, 0, False, torch.bfloat16),
        (SHAPE, 16, False, torch.bfloat16),
        pytest.param(AttentionShape(4, 2, 64), 32, False, torch.bfloat16, marks=pytest.mark.gpu),
        (GATED, 5, True, torch.float16),
        (AttentionShape(2, 2, 128), 0, True, torch.bfloat16),
        (AttentionShape(8, 2, 256, gated=True), 32, True, torch.bfloat16),
    ],
)
def test_outputs_and_gradients_match_float64(device, shape, pairs, norm, dtype):
    x, more = projection(shape, 600, device, dtype), options(shape, device, pairs, norm, dtype)
    leaves = [t.requires_grad_() for t in (x, *(more["norm"] or ())[:2])]
    exact_leaves = [t.detach().double().requires_grad_() for t in leaves]
    out, exact = whole(x, shape, **more), definition(exact_leaves[0], shape, pairs, *exact_leaves[1:])
    upstream = torch.randn_like(out)
    got = [out, *torch.autograd.grad(out, leaves, upstream)]
    expected = [exact, *torch.autograd.grad(exact, exact_leaves, upstream.double())]
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours - theirs).norm() < torch.finfo(dtype).eps * theirs.norm()
    # Each kind of head by itself, since the values' gradients are the largest.
    ours, theirs = (t[1].view(600 * shape.groups, -1, shape.head_dim) for t in (got, expected))
    assert ((ours - theirs).norm(dim=(0, 2)) < torch.finfo(dtype).eps * theirs.norm(dim=(0, 2))).all()


def test_equal_scores_give_the_running_mean(device):
    x = torch.zeros(1100, 2, 4, 32, dtype=torch.bfloat16, device=device)
    x[::2, :, 3] = 1
    means = (torch.arange(1100) // 2 + 1) / torch.arange(1, 1101)
    assert same(whole(x.flatten(1), SHAPE).cpu(), means.bfloat16()[:, None].expand(-1, 128))


def test_a_huge_score_picks_one_value_from_any_split(device):
    x = projection(SHAPE, 1100, device).view(1100, 2, 4, 32)
    x[:, :, :3] = 0
    x[:, :, :2, 0], x[700, :, 2, 0], x[:512, :, 2, 0] = 100, 100, -100
    out = whole(x.flatten(1), SHAPE).view(1100, 2, 2, 32)
    assert same(out[700:], x[700, :, 3:].expand(400, 2, 2, 32))
    assert out.isfinite().all()


def test_packed_sequences_and_their_gradients_are_the_same_as_alone(device):
    lengths, more = [70, 0, 1, 200, 5, 129], options(SHAPE, device, 16)
    x = projection(SHAPE, sum(lengths), device)
    x[271:276] = math.nan
    batch = Batch.packed(torch.tensor([0, *itertools.accumulate(lengths)]), len(x), device)
    out = attention_core(x.requires_grad_(), SHAPE, batch, **more)
    upstream = torch.randn_like(out)
    (grad,) = torch.autograd.grad(out, x, upstream)
    for index in (0, 1, 2, 3, 5):
        rows, own_out, own_upstream, own_grad = (t.split(lengths)[index] for t in (x, out, upstream, grad))
        alone = whole(rows, SHAPE, **more)
        assert same(alone, own_out)
        assert same(torch.autograd.grad(alone, rows, own_upstream)[0], own_grad)


@pytest.mark.parametrize(
    ("shape", "pairs", "norm", "max_step"),
    [
        (SHAPE, 0, False, 1),
        (GATED, 5, True, 8),
        # Heads this wide take other kernels on Hopper.
        pytest.param(AttentionShape(4, 2, 64), 0, False, 8, marks=pytest.mark.gpu),
        pytest.param(AttentionShape(6, 2, 64, gated=True), 8, True, 4, marks=pytest.mark.gpu),
        pytest.param(AttentionShape(4, 2, 128), 0, False, 1, marks=pytest.mark.gpu),
    ],
)
def test_any_schedule_gives_the_bits_of_training(device, shape, pairs, norm, max_step):
    draw, more = random.Random(0), options(shape, device, pairs, norm)
    inputs = [projection(shape, length, device) for length in (1100, 530, 70)]
    expected, done = [whole(x, shape, **more) for x in inputs], [0] * len(inputs)
    pages = Pages(shape, len(inputs), 1100, max_step, device, **more)
    poison = torch.full_like(inputs[0][:20], math.inf)
    while left := [slot for slot, x in enumerate(inputs) if done[slot] < len(x)]:
        parts, kept = [(-1, 0, 0, poison[: draw.randint(0, max_step if draw.random() < 0.5 else 20)])], []
        for slot in draw.sample(left, len(left)):
            # Steps carry every sequence over the ends of pages and of splits.
            room = -done[slot] % PAGE_TOKENS
            count = (
                draw.randint(1, max_step) if room < 4 else draw.choice([1, room - 3, room + 61, draw.randint(2, 99)])
            )
            rows = inputs[slot][done[slot] :][:count]
            rejected = poison[: draw.randint(0, max(max_step - len(rows), 0))]
            parts.append((slot, done[slot], len(rows) if len(rows) > max_step else 1, torch.cat([rows, rejected])))
            kept.append(len(rows))
        padding, *outs = pages.run(parts)
        assert same(padding, torch.zeros_like(padding))
        for (slot, position, _, _), count, out in zip(parts[1:], kept, outs, strict=True):
            assert same(out[:count], expected[slot][position : position + count])
            done[slot] += count


def test_sequences_share_the_pages_of_a_prefix(device):
    x, pages = projection(SHAPE, 150, device), Pages(SHAPE, 2, 150, 1, device)
    pages.run([(0, 0, 140, x[:140])])
    pages.table[1, :2] = pages.table[0, :2]
    first, second = pages.run([(0, 140, 1, x[140:141]), (1, 128, 22, x[128:])])
    assert same(torch.cat([first, second]), whole(x, SHAPE)[[140, *range(128, 150)]])


def test_the_rotation_is_accurate_at_the_billionth_position(device):
    from megatron_gdp.ops.attention.rotate_reference import _turn

    x, positions = torch.randn(4096, 1, 1, 32, device=device), torch.randint(2**30, (4096,), device=device)
    turned = _turn(x, positions, rotary_steps(frequencies(16)).to(device), 1.0)
    assert (turned[:, 0] - rotated(x[:, 0].double(), positions, 16)).abs().max() < 2e-6


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [SHAPE, AttentionShape(2, 1, 64)])
def test_pages_past_two_billion_elements(device, shape):
    x, pages = projection(shape, 150, device), Pages(shape, 1, 150, 1, device)
    count = 2**31 // (PAGE_TOKENS * 64) + 8
    pages.cache = AttentionCache.allocate(shape, count, torch.bfloat16, device)
    pages.table += count - 4
    outs = [*pages.run([(0, 0, 149, x[:149])]), *pages.run([(0, 149, 1, x[149:])])]
    assert same(torch.cat(outs), whole(x, shape))


@pytest.mark.parametrize(
    ("sizes", "message"), [((4, 3, 32), "4 heads cannot share 3"), ((4, 2, 36), "head_dim is 36"), ((1, 1, 264), "264")]
)
def test_a_bad_shape_is_named(sizes, message):
    with pytest.raises(ValueError, match=message):
        AttentionShape(*sizes)


def test_bad_arguments_are_named_before_a_page_changes(device):
    x, pages = projection(SHAPE, 4, device), Pages(SHAPE, 1, 4, 4, device)
    batch = dataclasses.replace(Batch.uniform(1, 4, device), max_step=4, pages=pages.table)
    good = {"projected": x, "shape": SHAPE, "batch": batch, "cache": pages.cache}
    for message, change in {
        "projected has shape": {"projected": x[:, 1:]},
        "projected has dtype": {"projected": x.float()},
        "batch.pages is None": {"batch": dataclasses.replace(batch, pages=None)},
        "batch.pages has dtype": {"batch": dataclasses.replace(batch, pages=pages.table.long())},
        "batch.max_step is 9": {"batch": dataclasses.replace(batch, max_step=9)},
        "cache.keys has dtype": {"projected": x.half()},
        "cache.keys has shape": {"cache": AttentionCache.allocate(GATED, 2, x.dtype, device)},
        "rotary has 17 pairs": options(SHAPE, device, 17),
        "rotary has dtype": {"rotary": frequencies(4).to(device)},
        "norm.q_weight has shape": options(GATED, device, norm=True),
        "scale is -1": {"scale": -1},
    }.items():
        with pytest.raises(ValueError, match=message):
            attention_core(**good | change)
    assert pages.cache.keys.isnan().all()
