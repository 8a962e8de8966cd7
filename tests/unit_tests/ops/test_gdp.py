import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from benchmarks.definition import recurrence

from megatron_gdp.ops import gated_delta_product

CLOSE = 6e-3  # relative to float64: three roundings to bf16


def inputs(device, batch=2, tokens=75, m=3, heads=4, groups=2, key=32, value=32, dtype=torch.bfloat16, decay=0.2):
    def normal(*shape):
        return torch.randn(batch, *shape, device=device)

    return [
        F.normalize(normal(tokens, groups, key), dim=-1).to(dtype),
        F.normalize(normal(tokens * m, groups, key), dim=-1).to(dtype),
        normal(tokens * m, heads, value).to(dtype),
        -decay * normal(tokens, heads).sigmoid(),
        normal(tokens * m, heads).sigmoid(),
        normal(heads, key, value),
    ]


def run(x, m=3, **options):
    return gated_delta_product(*x[:5], m, initial_state=x[5], output_final_state=True, **options)


def with_gradients(function, x, grads):
    x = [t.detach().requires_grad_() for t in x]
    outs = function(x)
    return [*outs, *torch.autograd.grad(outs, x, [grad.to(out.dtype) for grad, out in zip(grads, outs, strict=True)])]


def output_grads(x):
    return torch.randn(*x[3].shape, x[2].shape[-1], device=x[0].device).to(x[0].dtype), torch.randn_like(x[5])


def errors(x, m, exact=recurrence, **options):
    grads = output_grads(x)
    ours = with_gradients(lambda x: run(x, m, **options), x, grads)
    theirs = with_gradients(lambda x: exact(*x, m), [t.double() for t in x], grads)
    names = ("o", "state", "dq", "dk", "dv", "dg", "dbeta", "dstate")
    return {name: ((a - b).norm() / b.norm()).item() for name, a, b in zip(names, ours, theirs, strict=True)}


def same(a, b):
    return a.shape == b.shape and torch.equal(*(x.contiguous().view(torch.uint8) for x in (a, b)))


@pytest.mark.parametrize(
    ("m", "key", "value", "dtype", "max_beta"),
    [
        (1, 64, 64, torch.bfloat16, 1),
        (2, 100, 80, torch.bfloat16, 2),
        (3, 128, 64, torch.bfloat16, 1),
        (4, 64, 64, torch.float16, 1),
        (2, 256, 256, torch.bfloat16, 2),
    ],
)
def test_outputs_and_gradients_match_float64(device, m, key, value, dtype, max_beta):
    x = inputs(device, m=m, key=key, value=value, dtype=dtype)
    x[4] *= max_beta
    found = errors(x, m, max_beta=max_beta)
    assert max(found.values()) < CLOSE, found


@pytest.mark.parametrize("decay", [1e-3, 3.0, 12.0])
def test_the_decays_gradient_is_accurate_at_any_strength(device, decay):
    assert errors(inputs(device, decay=decay), 3)["dg"] < CLOSE


def test_beta_of_zero_has_a_gradient(device):
    x = inputs(device)
    x[4][:, ::2] = 0
    assert errors(x, 3)["dbeta"] < CLOSE


def test_l2_norm_option(device):
    x = inputs(device)
    x[0], x[1] = x[0] * 5, x[1] * 0.3

    def exact(q, k, *rest):
        return recurrence(*(t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k)), *rest)

    assert max(errors(x, 3, exact, use_qk_l2norm_in_kernel=True).values()) < CLOSE


def unit_case(device, tokens, beta, g):
    q = torch.eye(16, device=device, dtype=torch.bfloat16)[0].expand(1, tokens, 1, 16)
    g, beta = (torch.as_tensor(x, device=device).float().expand(tokens).reshape(1, tokens, 1) for x in (g, beta))
    return [q, q, torch.ones_like(q), g, beta, torch.zeros(1, 1, 16, 16, device=device)]


def unit_outputs(x):
    return run(x, 1, scale=1.0)[0][0, :, 0, 0].tolist()


def test_strong_decay(device):
    x = unit_case(device, 130, 0.5, -30.0)
    assert unit_outputs(x) == [0.5] * 130
    assert all(t.isfinite().all() for t in with_gradients(lambda x: run(x, 1), x, output_grads(x)))


@pytest.mark.parametrize("reset", [-math.inf, -1e6])
def test_a_reset_is_clean_and_later_decays_survive_it(device, reset):
    x = unit_case(device, 69, [1.0] * 5 + [0.5] + [0.0] * 63, [0.0] * 5 + [reset] + [-0.01] * 63)
    assert unit_outputs(x)[4:6] == [1.0, 0.5]
    assert run(x, 1)[1][0, 0, 0, 0].item() == pytest.approx(0.5 * math.exp(-0.63), rel=3e-3)
    assert all(t.isfinite().all() for t in with_gradients(lambda x: run(x, 1), x, output_grads(x)))


def test_tiny_decays_add_up(device):
    x = unit_case(device, 100_000, 0.0, -1e-6)
    x[5] += 1
    assert run(x, 1)[1][0, 0, 0, 0].item() == pytest.approx(math.exp(-0.1), abs=3e-4)


def test_closed_forms_without_decay(device):
    assert unit_outputs(unit_case(device, 8, 0.5, 0.0)) == [1 - 0.5**t for t in range(1, 9)]
    assert unit_outputs(unit_case(device, 256, 1.0, 0.0)) == [1.0] * 256
    assert unit_outputs(unit_case(device, 256, 2.0, 0.0)) == [2.0, 0.0] * 128


def test_nan_decay_is_not_taken_for_a_reset(device):
    assert math.isnan(unit_outputs(unit_case(device, 4, 0.5, [0.0, math.nan, 0.0, 0.0]))[-1])


@pytest.mark.parametrize("lowest_beta", [1.97, 2.0])
def test_repeated_reflections_never_grow_the_state(device, lowest_beta):
    keys = F.normalize(torch.randn(128, 16, device=device), dim=-1).bfloat16()
    keys[0] = 0
    keys[0, :3] = 3**-0.5
    k = keys.expand(1, 4096, 128, 16)
    beta = torch.empty(1, 4096, 128, device=device).uniform_(lowest_beta, 2.0)
    state = keys.float()[None, :, :, None].expand(1, 128, 16, 16)
    final = run([k[:, :1024], k, torch.zeros_like(k), None, beta, state], 4)[1]
    assert (final.norm(dim=(2, 3)) / state.norm(dim=(2, 3))).max() < 1.01


@pytest.mark.parametrize("key", [48, 60, 100])
def test_strided_views_inside_nan(device, key):
    x = inputs(device, m=2, key=key, value=80, tokens=40)
    buffers = [F.pad(t, (3, 2, 1, 1), value=math.nan) for t in x]
    before = [buffer.clone() for buffer in buffers]
    views = [buffer[..., 1:-1, 3:-2] for buffer in buffers]
    assert max(errors(views, 2).values()) < CLOSE
    assert all(map(same, run(views, 2), run(x, 2)))
    assert all(map(same, buffers, before))


def piece(x, start, end, index, m=3):
    rows = [t[:, start * n : end * n] for t, n in zip(x[:5], (1, m, m, 1, m), strict=True)]
    return [*rows, x[5][index : index + 1]]


def test_packed_sequences_equal_lone_ones_even_beside_nan(device):
    offsets = [0, *itertools.accumulate([0, 1, 23, 5, 0, 2, 47, 10])]
    x = inputs(device, batch=1, tokens=offsets[-1])
    x[5] = torch.randn(8, *x[5].shape[1:], device=device)
    grads = output_grads(x)
    for t in [*piece(x, 24, 29, 3), grads[0][:, 24:29]]:
        t.fill_(math.nan)
    o, state, *packed = with_gradients(lambda x: run(x, cu_seqlens=torch.tensor(offsets)), x, grads)
    for index, (start, end) in enumerate(itertools.pairwise(offsets)):
        if index != 3:
            alone = with_gradients(run, piece(x, start, end, index), (grads[0][:, start:end], grads[1][index, None]))
            assert all(map(same, alone, [o[:, start:end], state[index, None], *piece(packed, start, end, index)]))
    assert same(state[0], x[5][0])


def test_a_prefix_and_a_resumption_at_a_chunk_boundary_keep_the_bits(device):
    x = inputs(device, batch=1)
    whole, final = run(x)
    assert same(run(piece(x, 0, 37, 0))[0], whole[:, :37])
    x[5] = run(piece(x, 0, 30, 0))[1]
    assert all(map(same, run(piece(x, 30, 75, 0)), (whole[:, 30:], final)))


def test_grouped_keys_equal_expanded_ones(device):
    x = inputs(device)
    assert all(map(same, run(x), run([t.repeat_interleave(2, 2) for t in x[:2]] + x[2:])))


@pytest.mark.gpu
@pytest.mark.parametrize(("sequences", "tokens"), [(2100, 3), (4, 90_000)])
def test_huge_inputs_equal_their_pieces(device, sequences, tokens):
    """More than 65,535 sequences times heads; more than 2^31 elements in v."""
    one = inputs(device, batch=1, tokens=tokens, heads=32, groups=8, key=128, value=64)
    grads = output_grads(one)
    alone = with_gradients(lambda x: run(x, max_beta=1), one, grads)
    many = [[t.expand(sequences, *t.shape[1:]) for t in group] for group in (one, grads)]
    for together, lone in zip(with_gradients(lambda x: run(x, max_beta=1), *many), alone, strict=True):
        assert same(together[:1], lone) and same(together[-1:], lone)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda q: q.float(), "q has dtype torch.float32"),
        (1, lambda k: k[:, 1:], "k has shape"),
        (1, lambda k: k.half(), "k has dtype torch.float16"),
        (2, lambda v: v[:, :, :3], "3 value heads cannot share 2 key groups"),
        (2, lambda v: v.repeat(1, 1, 1, 9), "value_dim is 288"),
        (3, lambda g: g.to("meta"), "g is on device meta"),
        (4, lambda beta: beta[:, ::3], "beta has shape"),
        (5, lambda state: state[:1], "initial_state has shape"),
    ],
)
def test_bad_tensors_are_named(device, index, change, message):
    x = inputs(device)
    x[index] = change(x[index])
    with pytest.raises(ValueError, match=message):
        run(x)


@pytest.mark.parametrize(
    "options",
    [
        *({"cu_seqlens": torch.tensor(offsets)} for offsets in ([1, 75], [0, 74], [0, 80, 75], [0.0, 75.0], [[0, 75]])),
        {"num_householder": 5},
        {"scale": math.nan},
        {"max_beta": 3},
    ],
)
def test_bad_options_are_named(device, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gated_delta_product(*inputs(device, batch=1)[:5], **options)
