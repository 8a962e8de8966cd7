import math

import pytest
import torch
import triton
import triton.language as tl

from megatron_gdp.ops.arithmetic.launch import launch
from megatron_gdp.ops.gemm import linear
from megatron_gdp.ops.logprobs import token_logprobs
from megatron_gdp.ops.sampling import noise, reference, sample, stages

DEFAULTS = {
    "temperature": (1.0, torch.float32),
    "top_k": (0, torch.int32),
    "top_p": (1.0, torch.float32),
    "min_p": (0.0, torch.float32),
    "seeds": (None, torch.int64),
    "sample_indices": (0, torch.int32),
    "positions": (0, torch.int32),
}
MIXED = {
    "temperature": [0.0, 1.0, 0.7, 1.5, 0.9, 3.0],
    "top_k": [0, 0, 7, 0, 40, 290],
    "top_p": [1.0, 1.0, 1.0, 0.8, 0.9, 0.99],
    "min_p": [0.0, 0.0, 0.0, 0.3, 0.0, 0.5],
}


def settings(logits, **given):
    """Each setting as one value for all rows or one for each; by default the row's index is its seed."""
    rows, result = len(logits), {}
    for name, (default, dtype) in DEFAULTS.items():
        value = given.get(name, torch.arange(rows) if default is None else default)
        result[name] = torch.as_tensor(value, dtype=dtype, device=logits.device).expand(rows).clone()
    return result


def draw(logits, vocab_size=None, logprob_temperature=None, **given):
    return sample(logits, vocab_size=vocab_size, logprob_temperature=logprob_temperature, **settings(logits, **given))


def same(first, second):
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(first, second, strict=True))


def repeated(values, rows, device, width=256):
    logits = torch.full((rows, width), -math.inf, dtype=torch.bfloat16, device=device)
    logits[:, : len(values)] = torch.as_tensor(values)
    return logits


def assert_frequencies(tokens, probabilities):
    counts = torch.bincount(tokens.cpu(), minlength=len(probabilities)).double()
    expected = len(tokens) * probabilities / probabilities.sum()
    possible = expected > 0
    assert not counts[~possible].any()
    chi_squared = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert torch.special.gammaincc((possible.sum() - 1) / 2, chi_squared / 2) > 1e-4


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [
        (0, [0, 0, 0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [-1, -1, -1, -1], [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_its_known_answers(key, counter, words):
    assert reference.philox(torch.tensor(key), *torch.tensor(counter)).tolist() == words


@triton.jit
def gumbel_kernel(bits, out, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(out + offsets, noise.gumbel(tl.load(bits + offsets).to(tl.uint32)))


def test_noise_is_finite_for_extreme_bits_and_equals_its_twin(kernel_device):
    bits = torch.randint(1 << 32, (1024,)) >> torch.arange(1024) % 32
    bits[:2] = torch.tensor([0, 0xFFFFFFFF])
    bits, out = bits.to(kernel_device), torch.empty(1024, device=kernel_device)
    launch(gumbel_kernel, (1,), bits, out, 1024)
    assert torch.equal(out, reference.gumbel(bits))
    assert out[:2].tolist() == pytest.approx([33 * math.log(2), -math.log(24 * math.log(2))])


@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 0.7}, {"min_p": 0.5}])
def test_no_bits_draw_a_filtered_token(monkeypatch, filters):
    # All zeros are the largest noise and all ones the smallest; the last row gives the largest to filtered tokens only.
    bits = torch.tensor([[0] * 4, [0xFFFFFFFF] * 4, [0, 0xFFFFFFFF, 0xFFFFFFFF, 0]])
    monkeypatch.setattr(reference, "random_bits", lambda *_: bits)
    tokens, logprobs = draw(repeated([0.0, 1.0, 1.5, 0.0], 3, "cpu", width=4), **filters)
    assert tokens.tolist() == [2, 2, 2] and logprobs.isfinite().all()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1.0, 0, 1.0, [0, 1, 2, 3, 4, 5]),
        (0.5, 0, 1.0, [0, 1, 2, 3, 4, 5]),
        (2.0, 3, 1.0, [1, 2, 4]),  # the tie of tokens 2 and 5 goes to the lower id
        (1.0, 0, 0.75, [1, 2, 4]),  # running shares are 0.45, 0.72, 0.82, 0.92
        (0.5, 0, 0.75, [1, 4]),  # the temperature comes first: 0.68, 0.93
        (1.0, 3, 0.85, [1, 4]),  # top-p divides by what top-k left: 0.55, 0.88
    ],
)
def test_tokens_follow_the_filtered_distribution(device, temperature, top_k, top_p, kept):
    values = torch.tensor([0.0, 2.0, 0.5, -1.0, 1.5, 0.5], dtype=torch.float64)
    tokens, _ = draw(repeated(values, 20000, device, 16), temperature=temperature, top_k=top_k, top_p=top_p)
    assert_frequencies(tokens, (values / temperature).exp() * torch.isin(torch.arange(6), torch.tensor(kept)))


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"min_p": 0.2}, [1, 2, 4, 5]),  # shares of the first token's probability are 0.61, 0.22, 0.22, 0.14
        ({"min_p": 0.2, "temperature": 0.5}, [1, 4]),  # the temperature comes first: 0.37, 0.05
        ({"min_p": 0.2, "top_k": 3}, [1, 2, 4]),
        ({"min_p": 0.5, "top_p": 0.6}, [1, 4]),  # top-p comes first: 0.45 of all, but 0.62 of what min-p would leave
    ],
)
def test_min_p_keeps_tokens_nearly_as_likely_as_the_first(device, given, kept):
    values = torch.tensor([0.0, 2.0, 0.5, -1.0, 1.5, 0.5], dtype=torch.float64)
    tokens, _ = draw(repeated(values, 5000, device, 16), **given)
    weights = (values / given.get("temperature", 1)).exp()
    assert_frequencies(tokens, weights * torch.isin(torch.arange(6), torch.tensor(kept)))


def test_a_min_p_of_one_keeps_every_tie_for_first(device):
    tokens, _ = draw(repeated([0.0, 1.0, 0.99, 1.0], 100, device, 16), min_p=1.0)
    assert tokens.unique().tolist() == [1, 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernels_apply_min_p_between_adjacent_logits(kernel_device, dtype):
    # Seven adjacent values, so close that only min-p tells them apart.
    logits = (torch.ones(12, 7, dtype=dtype).view(torch.int16) + torch.arange(7, dtype=torch.int16)).view(dtype)
    min_p = math.exp(-1.5 * torch.finfo(dtype).eps)
    tokens, _ = draw(logits.to(kernel_device), min_p=min_p)
    assert tokens.unique().tolist() == [5, 6]


@pytest.mark.parametrize("key", ["seeds", "sample_indices", "positions"])
def test_each_part_of_the_key_gives_independent_draws(device, key):
    steps = torch.arange(8000) << (32 if key == "seeds" else 0)
    tokens, _ = draw(repeated([0.0] * 6, 8000, device, 16), **{"seeds": 5, key: steps})
    assert_frequencies(tokens[0::2] * 6 + tokens[1::2], torch.ones(36, dtype=torch.float64))


@pytest.mark.parametrize(
    ("top_k", "top_p", "count"), [(3, 1.0, 3), (0, 0.5, 4), (0, 0.5001, 5), (4, 0.5, 2), (0, 0.0, 1), (1, 1.0, 1)]
)
def test_filters_cut_equal_logits_exactly(device, top_k, top_p, count):
    tokens, _ = draw(repeated([0.0, -0.0] * 4, 400, device, 16), top_k=top_k, top_p=top_p)
    assert tokens.unique().tolist() == list(range(count))


@pytest.mark.parametrize("distinct_values", [1, 3, 1000])
def test_kernels_cut_ties_across_tiles_like_the_reference(kernel_device, monkeypatch, distinct_values):
    monkeypatch.setattr(stages, "PROGRAMS", 1)
    monkeypatch.setattr(stages, "FEWEST_PARTS", 1)
    logits = (torch.randint(distinct_values, (8, 2304), device=kernel_device) / distinct_values - 0.5).half()[:, :2301]
    given = settings(logits, top_k=[2, 18, 19, 1024, 1100, 0, 0, 2300], top_p=[1, 1, 1, 1, 0.99, 0.02, 0.6, 0.9])
    arguments = logits, *given.values(), given["temperature"]
    assert same(stages.sample(*arguments), reference.sample(*arguments))


def test_logprobs_are_the_models_own_unless_tempered(device):
    logits = torch.tensor([[0.5, 0.3, 0.2]], device=device).log().half()
    tokens, logprobs = draw(logits, temperature=0.5, top_k=1)
    _, tempered = draw(logits, temperature=0.5, top_k=1, logprob_temperature=torch.tensor([0.5], device=device))
    assert tokens.item() == 0
    assert [logprobs.item(), tempered.item()] == pytest.approx([-0.693, -0.419], abs=1e-3)


def check_bits_of_token_logprobs(device, tempered):
    hidden, weight = torch.randn(6, 64, device=device).bfloat16(), torch.randn(384, 64, device=device).bfloat16() / 4
    temperature = torch.tensor(MIXED["temperature"], device=device) if tempered else None
    tokens, logprobs = draw(linear(hidden, weight), vocab_size=300, logprob_temperature=temperature, **MIXED)
    assert same([logprobs], [token_logprobs(hidden, weight, tokens, vocab_size=300, temperature=temperature)])


@pytest.mark.parametrize("tempered", [False, True])
def test_logprobs_have_the_bits_of_token_logprobs(device, tempered):
    check_bits_of_token_logprobs(device, tempered)


def test_kernel_logprobs_have_the_bits_of_token_logprobs(kernel_device):
    check_bits_of_token_logprobs(kernel_device, False)


def test_a_row_depends_on_no_other_row_and_on_no_padding(device):
    logits = torch.randn(6, 384, device=device).bfloat16()
    given = settings(logits, **MIXED)
    together = sample(logits, vocab_size=300, **given)
    logits[:, 300:] = math.nan
    for row in range(6):
        alone = sample(logits[row, None], vocab_size=300, **{name: value[row, None] for name, value in given.items()})
        assert same(alone, [result[row, None] for result in together])


def test_greedy_ties_go_to_the_lowest_id_and_broken_rows_stay_in_range(kernel_device):
    logits = torch.zeros(6, 384, dtype=torch.bfloat16, device=kernel_device)
    logits[:, 300:] = 100
    logits[0, [130, 140, 290]] = 1
    logits[1], logits[2], logits[3, 200] = math.nan, -math.inf, math.inf
    given = {"temperature": [0, 1, 1, 1, -1, 1], "top_k": 5, "top_p": [1, 1, 0.5, 1, 1, math.nan]}
    tokens, logprobs = draw(logits, vocab_size=300, **given)
    assert tokens.tolist() == [130, 0, 0, 200, 0, 0]
    assert logprobs[0].isfinite() and logprobs[1:].isnan().all()


def test_no_rows(kernel_device):
    tokens, logprobs = draw(repeated([0.0], 0, kernel_device))
    assert tokens.shape == logprobs.shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": torch.tensor([1.0, -1.0])}, r"temperature\[1\] is -1.0"),
        ({"temperature": torch.tensor([math.inf, 1.0])}, r"temperature\[0\] is inf"),
        ({"logprob_temperature": torch.tensor([math.nan, 1.0])}, r"logprob_temperature\[0\] is nan"),
        ({"top_k": torch.tensor([0, -1], dtype=torch.int32)}, r"top_k\[1\] is -1"),
        ({"top_p": torch.tensor([1.5, 1.0])}, r"top_p\[0\] is 1.5"),
        ({"min_p": torch.tensor([0.0, -0.5])}, r"min_p\[1\] is -0.5"),
        ({"seeds": torch.zeros(2)}, "seeds has dtype"),
        ({"positions": torch.zeros(3, dtype=torch.int32)}, "positions has shape"),
        ({"sample_indices": torch.zeros(2, dtype=torch.int32, device="meta")}, "sample_indices is on device"),
        ({"logits": torch.zeros(2, 256)}, "logits has dtype"),
        ({"vocab_size": 257}, "vocab_size is 257"),
    ],
)
def test_bad_arguments_are_named(change, message):
    logits = repeated([0.0], 2, "cpu")
    with pytest.raises(ValueError, match=message):
        sample(**{"logits": logits} | settings(logits) | change)


@pytest.mark.gpu
def test_one_graph_serves_any_settings(device):
    logits = torch.randn(6, 131072, device=device).bfloat16()
    given = settings(logits, temperature=0.0)
    sample(logits, **given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = sample(logits, **given)
    for shift in range(6):
        logits.normal_(std=shift + 0.5)
        for name, value in settings(logits, positions=shift, **MIXED).items():
            given[name].copy_(value.roll(shift))
        graph.replay()
        assert same(results, reference.sample(logits, *given.values(), None))
