import math
import random

import pytest
import torch
import torch.nn.functional as F
from benchmarks.definition import recurrence

from megatron_gdp.ops import Batch, MixerCache, MixerOptions, MixerShape, mixer_core
from megatron_gdp.ops.mixer import cached

SHAPE = MixerShape(4, 2, 32, 32, 3)
PLAIN = MixerOptions()


def parameters(shape, device, conv=True, decay=True):
    return [
        (torch.rand(shape.conv_width, 1, 4, device=device) - 0.5).bfloat16() if conv else None,
        (torch.rand(shape.heads, device=device) * 16).log() if decay else None,
        torch.randn(shape.heads, device=device) - 4 if decay else None,
        (torch.rand(shape.inner_width, device=device) + 0.5).bfloat16(),
    ]


def projection(shape, rows, device):
    return torch.randn(rows, shape.projection_width, device=device).bfloat16()


def whole(x, weights, shape, options=PLAIN):
    return mixer_core(x, *weights, shape, options, Batch.uniform(1, len(x), x.device))


def definition(x, conv, a_log, dt_bias, norm_weight, shape, options):
    m, heads, groups = shape.num_householder, shape.heads, shape.groups
    z, mixed, b, a = x.split([shape.inner_width, shape.conv_width, m * heads, heads], 1)
    if conv is not None:
        mixed = F.conv1d(F.pad(mixed.T, (3, 0)), conv, groups=shape.conv_width).T
    v, vectors = F.silu(mixed).tensor_split([m * shape.inner_width], 1)
    v, vectors = v.unflatten(1, (m, heads, -1)), vectors.unflatten(1, (m + 1, groups, -1))
    vectors = vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    g = (
        a * 0
        if a_log is None
        else (-a_log.exp() * F.softplus(a + dt_bias)).clamp(min=-(options.decay_floor or math.inf))
    )
    beta = b.sigmoid().unflatten(1, (m, heads)) * (2 if options.negative_eigenvalues else 1)
    inputs = (vectors[:, m], vectors[:, :m].flatten(0, 1), v.flatten(0, 1), g, beta.flatten(0, 1))
    o, gate = (
        recurrence(*(t[None] for t in inputs), x.new_zeros(1, heads, shape.key_dim, shape.value_dim), m)[0],
        F.silu(z),
    )
    o = o[0].flatten(1)
    pieces = (o if options.norm_before_gate else o * gate).unflatten(
        1, (heads if options.norm_per_head else groups, -1)
    )
    normed = F.rms_norm(pieces, pieces.shape[-1:], eps=options.norm_eps).flatten(1) * norm_weight
    return normed * gate if options.norm_before_gate else normed


@pytest.mark.parametrize(
    ("options", "conv", "decay"),
    [
        (PLAIN, True, True),
        (MixerOptions(decay_floor=0.3, norm_before_gate=True, norm_per_head=True), True, True),
        (MixerOptions(negative_eigenvalues=True), False, False),
    ],
)
def test_output_and_gradients_match_float64(device, options, conv, decay):
    ours = [projection(SHAPE, 150, device), *parameters(SHAPE, device, conv, decay)]
    exact = [None if x is None else x.double() for x in ours]
    ours_live, exact_live = ([x.requires_grad_() for x in side if x is not None] for side in (ours, exact))
    grad = torch.randn(150, SHAPE.inner_width, device=device).bfloat16()
    out, want = whole(ours[0], ours[1:], SHAPE, options), definition(*exact, SHAPE, options)
    got = [out, *torch.autograd.grad(out, ours_live, grad)]
    for a, b in zip(got, [want, *torch.autograd.grad(want, exact_live, grad.double())], strict=True):
        assert (a - b).norm() / b.norm() < (1e-2 if a.numel() > SHAPE.heads else 2e-2)


def test_nothing_crosses_a_document_boundary(device):
    x, weights = projection(SHAPE, 60, device).requires_grad_(), parameters(SHAPE, device)
    packed = mixer_core(x, *weights, SHAPE, PLAIN, Batch.packed(torch.tensor([0, 2, 2, 35, 60]), 60, device))
    apart = torch.cat([whole(part, weights, SHAPE) for part in x.split([2, 33, 25])])
    grad = torch.randn_like(packed)
    assert torch.equal(packed, apart)
    assert torch.equal(*(torch.autograd.grad(out, x, grad)[0] for out in (packed, apart)))


def poisoned_cache(shape, slots, max_step, device):
    cache = MixerCache.allocate(shape, slots, max_step, torch.bfloat16, device)
    for tensor in cache.tensors():
        tensor.fill_(math.nan)
    return cache


def run_pass(pieces, weights, shape, options, cache):
    """`pieces` are (rows, slot, position, settled, confirmed)."""
    counts = [len(piece[0]) for piece in pieces]
    table = [(sum(counts[:i]), counts[i], *piece[1:]) for i, piece in enumerate(pieces)]
    x = torch.cat([piece[0] for piece in pieces])
    batch = Batch(torch.tensor(table, dtype=torch.int32, device=x.device), cache.max_step, max(counts) > cache.max_step)
    return mixer_core(x, *weights, shape, options, batch, cache).split(counts)


@pytest.mark.parametrize("m", [1, 2, 3, 4])
def test_every_offset_and_step_length_gives_the_training_bits(device, m):
    """One slot per offset in a chunk and step length: prefill, then three steps whose last drafts are not finite."""
    shape, options = MixerShape(2, 1, 32, 32, m), MixerOptions(negative_eigenvalues=m % 2 == 0)
    x, weights = projection(shape, 2 * shape.chunk_tokens + 25, device), parameters(shape, device)
    want = whole(x, weights, shape, options)
    plans = [(offset, length) for offset in range(1, shape.chunk_tokens + 1) for length in range(1, 9)]
    positions = [offset + shape.chunk_tokens * (length % 2) for offset, length in plans]
    cache, settled, rng = poisoned_cache(shape, len(plans), 8, device), list(positions), random.Random(m)
    outs = run_pass([(x[:at], slot, 0, 0, at) for slot, at in enumerate(positions)], weights, shape, options, cache)
    assert all(torch.equal(out, want[: len(out)]) for out in outs)
    for _ in range(3):
        accepted = [rng.choice([length, rng.randint(1, length)]) for _, length in plans]
        pieces = [
            (torch.cat([x[at : at + good], x[: length - good] * math.inf]), slot, at, settled[slot], 1)
            for slot, ((_, length), at, good) in enumerate(zip(plans, positions, accepted, strict=True))
        ]
        for slot, out in enumerate(run_pass(pieces, weights, shape, options, cache)):
            at, good = positions[slot], accepted[slot]
            assert torch.equal(out[:good], want[at : at + good])
            settled[slot], positions[slot] = at + 1, at + good


@pytest.mark.parametrize("conv", [True, False])
def test_prefill_cut_anywhere_gives_the_training_bits(device, conv):
    x, weights = projection(SHAPE, 70, device), parameters(SHAPE, device, conv)
    cache, done = poisoned_cache(SHAPE, 45, 1, device), [[] for _ in range(45)]
    cuts = [(0, first, first + 1 + first * 7 % 23, 69, 70) for first in range(1, 46)]
    for n in range(4):
        pieces = [(x[cut[n] : cut[n + 1]], slot, cut[n], cut[n], cut[n + 1] - cut[n]) for slot, cut in enumerate(cuts)]
        for slot, out in enumerate(run_pass(pieces, weights, SHAPE, PLAIN, cache)):
            done[slot].append(out)
    want = whole(x, weights, SHAPE)
    assert all(torch.equal(torch.cat(outs), want) for outs in done)


@pytest.mark.parametrize("size", [16, 48, 112])
def test_a_pass_cut_into_pieces_gives_the_same_outputs_and_cache(device, monkeypatch, size):
    x, weights = projection(SHAPE, 200, device), parameters(SHAPE, device)
    want, caches = whole(x, weights, SHAPE), [poisoned_cache(SHAPE, 4, 2, device) for _ in range(2)]
    spans = [(0, 33), (7, 9), (13, 157), (20, 26)]
    for cache in caches:
        run_pass([(x[:at], slot, 0, 0, at) for slot, (at, _) in enumerate(spans) if at], weights, SHAPE, PLAIN, cache)
    parts = [(x[at:end], slot, at, at, end - at) for slot, (at, end) in enumerate(spans)]
    run_pass(parts, weights, SHAPE, PLAIN, caches[0])
    monkeypatch.setattr(cached, "piece_rows", lambda *_: size)
    outs = run_pass(parts, weights, SHAPE, PLAIN, caches[1])
    assert all(torch.equal(out, want[at:end]) for out, (at, end) in zip(outs, spans, strict=True))
    for one, other in zip(*(cache.tensors() for cache in caches), strict=True):
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


@pytest.mark.gpu
def test_a_graph_of_overlapping_pieces_gives_the_training_bits():
    shape, device, graph = MixerShape(32, 8, 128, 64, 3), torch.device("cuda"), torch.cuda.CUDAGraph()
    x, weights = projection(shape, 9001, device), parameters(shape, device)
    batch, cache = Batch(Batch.uniform(1, len(x), device).segments, 1), poisoned_cache(shape, 1, 1, device)
    mixer_core(x, *weights, shape, PLAIN, batch, cache)
    with torch.cuda.graph(graph):
        assert cached.piece_rows(len(x), batch, shape.geometry(False)) < len(x) / 4
        out = mixer_core(x, *weights, shape, PLAIN, batch, cache)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert torch.equal(out, whole(x, weights, shape))


def test_padding_gives_zeros_and_leaves_idle_slots_alone(kernel_device):
    x, weights = projection(SHAPE, 2, kernel_device), parameters(SHAPE, kernel_device)
    padding = projection(SHAPE, 19, kernel_device)
    padding[:, SHAPE.inner_width :] = math.nan
    cache = poisoned_cache(SHAPE, 3, 2, kernel_device)
    outs = run_pass([(padding[:1], -1, 0, 0, 1), (x, 1, 0, 0, 1), (padding, -1, 0, 0, 1)], weights, SHAPE, PLAIN, cache)
    assert not outs[0].any() and not outs[2].any()
    assert torch.equal(outs[1], whole(x, weights, SHAPE))
    assert all(tensor[0::2].isnan().all() for tensor in cache.tensors())


@pytest.mark.gpu
def test_a_state_pool_of_more_than_2_31_elements(device):
    shape = MixerShape(32, 8, 128, 64, 3)
    x, weights = projection(shape, 33, device), parameters(shape, device)
    cache = MixerCache.allocate(shape, 8300, 4, torch.bfloat16, device)
    outs = [
        run_pass([(x[a:b], 8299, a, a, b - a)], weights, shape, PLAIN, cache)[0]
        for a, b in ((0, 27), (27, 31), (31, 33))
    ]
    assert torch.equal(torch.cat(outs), whole(x, weights, shape))


def test_a_request_with_three_drafts_takes_at_most_2_mib_a_layer():
    assert (
        MixerCache.allocate(MixerShape(32, 8, 128, 64, 3), 1, 4, torch.bfloat16, torch.device("cpu")).nbytes <= 2 << 20
    )


def test_bad_arguments_are_named_before_the_cache_changes(device):
    x, weights = projection(SHAPE, 2, device), parameters(SHAPE, device)
    cache, table = poisoned_cache(SHAPE, 1, 2, device), Batch.uniform(1, 2, device).segments
    for arguments, max_step, message in [
        ((x[:, 1:], *weights), 2, "projected has shape"),
        ((x.half(), None, *weights[1:]), 2, "cache has dtype"),
        ((x, weights[0][:, :, :3], *weights[1:]), 2, "conv_weight has shape"),
        ((x, weights[0], weights[1].bfloat16(), *weights[2:]), 2, "a_log has dtype"),
        ((x, weights[0], None, *weights[2:]), 2, "a_log and dt_bias"),
        ((x, *weights), 3, "batch.max_step is 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            mixer_core(*arguments, SHAPE, PLAIN, Batch(table, max_step), cache)
    assert all(tensor.isnan().all() for tensor in cache.tensors())
    with pytest.raises(ValueError, match="key_dim is 60"):
        MixerShape(4, 2, 60, 32, 3)
