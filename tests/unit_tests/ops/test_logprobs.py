import math

import pytest
import torch

from megatron_gdp.ops.gemm import linear
from megatron_gdp.ops.logprobs import op, rank_logits, reference, token_logprobs

VOCAB, PADDED, WIDTH = 300, 384, 64


@pytest.fixture(autouse=True)
def narrow_slices(monkeypatch):
    monkeypatch.setattr(op, "SLICE", 128)


def head(device, rows=24, dtype=torch.bfloat16):
    hidden = torch.randn(rows, WIDTH, device=device).to(dtype)
    weight = (0.3 * torch.randn(PADDED, WIDTH, device=device)).to(dtype)
    weight[VOCAB:] = math.nan
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(VOCAB, (rows,), device=device)


def run(hidden, weight, targets, upstream=None, **options):
    logprobs = token_logprobs(hidden, weight, targets, vocab_size=VOCAB, **options)
    upstream = torch.ones_like(logprobs) if upstream is None else upstream
    return logprobs.detach(), *torch.autograd.grad(logprobs, (hidden, weight), upstream)


def same(first, second):
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(first, second, strict=True))


def relative_error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def check_against_float64(device, dtype, tempered, tolerance):
    hidden, weight, targets = head(device, dtype=dtype)
    targets[3] = -100
    upstream = torch.randn(len(hidden), device=device)
    temperature = torch.tensor([0.0, 0.5, 2.0] * 8, device=device) if tempered else None
    logprobs, hidden_grad, weight_grad = run(hidden, weight, targets, upstream, temperature=temperature)

    logits = linear(hidden, weight)[:, :VOCAB].detach().double().requires_grad_()
    divisor = temperature.masked_fill(temperature == 0, 1)[:, None] if tempered else 1
    want = -torch.nn.functional.cross_entropy(logits / divisor, targets, reduction="none")
    (logit_grad,) = torch.autograd.grad(want, logits, upstream.double())
    assert (logprobs - want).abs().max() < 5e-6
    assert relative_error(hidden_grad, logit_grad @ weight[:VOCAB].double()) < tolerance
    assert relative_error(weight_grad[:VOCAB], logit_grad.T @ hidden.double()) < tolerance
    assert logprobs[3] == 0 and not hidden_grad[3].any() and not weight_grad[VOCAB:].any()


@pytest.mark.parametrize(
    ("dtype", "tempered", "tolerance"),
    [(torch.bfloat16, False, 4e-3), (torch.float16, True, 5e-4), (torch.float32, False, 5e-6)],
)
def test_values_and_gradients_match_float64(device, dtype, tempered, tolerance):
    check_against_float64(device, dtype, tempered, tolerance)


def test_kernels_match_float64_across_slices(kernel_device):
    check_against_float64(kernel_device, torch.bfloat16, True, 4e-3)


@pytest.mark.parametrize(("spread", "offset"), [(0.0, 0.0), (1.0, 0.0), (5.0, -3000.0), (100.0, 0.0)])
def test_fixed_point_sums_are_accurate_over_a_large_vocabulary(spread, offset):
    logits = (spread * torch.randn(4, 131072) + offset).bfloat16()
    logits[0, 77] += 17  # its neighbours' weights are at the edge of what a block's mass resolves
    inverse = torch.ones(4)
    top, log_mass = reference.merge_blocks(*reference.summarize_blocks(logits, inverse), inverse)
    assert (top.double() + log_mass.double() - logits.double().logsumexp(1)).abs().max() < 1e-5


def test_sharding_the_vocabulary_changes_no_logprob(device, monkeypatch):
    hidden, weight, targets = head(device)
    sliced = token_logprobs(hidden, weight, targets, vocab_size=VOCAB)
    monkeypatch.setattr(op, "SLICE", 512)
    assert same([sliced], [token_logprobs(hidden, weight[:VOCAB], targets)])


@pytest.mark.parametrize("group", [1, 255, 256, 257])
def test_a_row_depends_on_no_other_row(device, group):
    hidden, weight, targets = head(device, rows=40 if group == 1 else 600)
    parts = [run(x, weight, y) for x, y in zip(hidden.split(group), targets.split(group), strict=True)]
    assert same(run(hidden, weight, targets)[:2], [torch.cat([part[i] for part in parts]) for i in range(2)])


def test_recomputed_logits_give_the_bits_of_kept_ones_at_one_more_pass(device, monkeypatch):
    arguments, products, matmul = head(device), [], op.matmul
    monkeypatch.setattr(op, "matmul", lambda *args, **kwargs: products.append(1) or matmul(*args, **kwargs))
    kept = run(*arguments)
    assert len(products) == 9
    for max_kept_bytes, count in [(24 * 128 * 2, 11), (0, 12)]:
        products.clear()
        assert same(kept, run(*arguments, max_kept_bytes=max_kept_bytes))
        assert len(products) == count


def test_a_second_backward_repeats_the_first(device):
    hidden, weight, targets = head(device)
    loss = token_logprobs(hidden, weight, targets, vocab_size=VOCAB).sum()
    assert same(*(torch.autograd.grad(loss, (hidden, weight), retain_graph=True) for _ in range(2)))


def test_either_input_may_be_frozen(device):
    hidden, weight, targets = head(device)
    want = run(hidden, weight, targets)[1:]
    token_logprobs(hidden, weight.detach(), targets, vocab_size=VOCAB).sum().backward()
    token_logprobs(hidden.detach(), weight, targets.int(), vocab_size=VOCAB).sum().backward()
    assert same(want, (hidden.grad, weight.grad))


def test_the_weight_gradient_is_added_to_main_grad(device):
    hidden, weight, targets = head(device)
    want = run(hidden, weight, targets)[2]
    weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight, dtype=torch.float32), False
    for _ in range(2):
        weight.grad = None
        token_logprobs(hidden, weight, targets, vocab_size=VOCAB, accumulate_main_grad=True).sum().backward()
    assert weight.grad_added_to_main_grad and not weight.grad.any()
    assert torch.equal(weight.main_grad.bfloat16(), 2 * want)
    assert not torch.equal(weight.main_grad, weight.main_grad.bfloat16().float())


def test_no_rows(kernel_device):
    logprobs, hidden_grad, weight_grad = run(*head(kernel_device, rows=0))
    assert logprobs.shape == (0,) and hidden_grad.shape == (0, WIDTH) and not weight_grad.any()


def test_kernels_answer_bad_targets_and_temperatures_with_nan(kernel_device):
    hidden, weight, targets = head(kernel_device)
    targets[:5] = torch.tensor([VOCAB, PADDED, -1, 1 << 32, -(1 << 62)])
    temperature = torch.ones(len(hidden), device=kernel_device)
    temperature[5:8] = torch.tensor([-1, math.inf, math.nan])
    logprobs, hidden_grad, _ = run(hidden, weight, targets, temperature=temperature)
    assert logprobs[:8].isnan().all() and hidden_grad[:8].isnan().all()
    assert logprobs[8:].isfinite().all() and hidden_grad[8:].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([0, VOCAB])}, r"targets\[1\] is 300; expected a token id from 0 to 299"),
        ({"targets": torch.tensor([-1, 0])}, r"targets\[0\] is -1"),
        ({"targets": torch.zeros(2)}, "targets has dtype"),
        ({"targets": torch.tensor([0])}, "targets has shape"),
        ({"hidden": torch.zeros(2, 1, WIDTH)}, "hidden has shape"),
        ({"weight": torch.zeros(PADDED, WIDTH)}, "weight has dtype"),
        ({"weight": torch.zeros(PADDED, 3).bfloat16()}, "weight has shape"),
        ({"vocab_size": PADDED + 1}, "vocab_size is 385"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"temperature": torch.tensor([1.0, -2.0])}, r"temperature\[1\] is -2.0"),
        ({"accumulate_main_grad": True}, "no main_grad"),
        ({"max_kept_bytes": -1}, "max_kept_bytes is -1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("hidden", "weight", "targets"), head("cpu", rows=2), strict=True), vocab_size=VOCAB)
    with pytest.raises(ValueError, match=message):
        token_logprobs(**arguments | change)


@pytest.mark.gpu
def test_more_than_two_billion_logits_take_little_memory(device, monkeypatch):
    monkeypatch.undo()
    rows, vocab_size = 16500, 131072
    hidden = torch.randn(rows, WIDTH, device=device).bfloat16().requires_grad_()
    weight = torch.randn(vocab_size, WIDTH, device=device).bfloat16()
    targets = torch.randint(vocab_size, (rows,), device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    logprobs = token_logprobs(hidden, weight, targets, max_kept_bytes=0)
    logprobs.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1 << 30
    assert torch.equal(logprobs[-32:], token_logprobs(hidden[-32:], weight, targets[-32:]))


def check_ranking(device, tempered):
    hidden, weight, targets = head(device, rows=6)
    temperature = torch.tensor([0.0, 0.5, 2.0] * 2, device=device) if tempered else None
    logits = linear(hidden, weight).detach()
    ranking = rank_logits(logits, targets, 20, vocab_size=VOCAB, temperature=temperature)

    divisor = temperature.masked_fill(temperature == 0, 1)[:, None] if tempered else 1
    exact = (logits[:, :VOCAB].double() / divisor).log_softmax(1)
    wanted = [sorted(range(VOCAB), key=lambda token: (-row[token], token))[:20] for row in logits.tolist()]
    assert ranking.top_tokens.tolist() == wanted
    assert (ranking.top_logprobs - exact.gather(1, ranking.top_tokens.long())).abs().max() < 5e-6
    for tokens, logprobs in [(targets, ranking.logprobs), (ranking.top_tokens[:, 7], ranking.top_logprobs[:, 7])]:
        scored = token_logprobs(hidden, weight, tokens, vocab_size=VOCAB, temperature=temperature)
        assert same([logprobs.contiguous()], [scored.detach()])


@pytest.mark.parametrize("tempered", [False, True])
def test_rankings_match_float64_and_have_the_bits_of_token_logprobs(device, tempered):
    check_ranking(device, tempered)


def test_kernel_rankings_match_float64_and_have_the_bits_of_token_logprobs(kernel_device):
    check_ranking(kernel_device, True)


def test_ranks_tie_toward_the_lowest_id_and_stay_in_range(kernel_device):
    vocab_size = 40 * 128 + 3
    logits = torch.zeros(6, 41 * 128, dtype=torch.bfloat16, device=kernel_device)
    logits[0, 0::2] = -0.0
    logits[1, 5::128], logits[1, vocab_size - 1] = 1, 2  # more tied blocks than ranks
    logits[2], logits[2, 4000] = -math.inf, 0
    logits[3], logits[4], logits[5, 700] = math.nan, -math.inf, math.nan
    logits[:, vocab_size:] = 100
    targets = torch.zeros(6, dtype=torch.int64, device=kernel_device)
    ranking, ids = rank_logits(logits, targets, 20, vocab_size=vocab_size), list(range(20))
    spread = [vocab_size - 1, *range(5, 19 * 128, 128)]
    assert ranking.top_tokens.tolist() == [ids, spread, [4000, *ids[:19]], ids, ids, [700, *ids[:19]]]
    assert ranking.top_logprobs[0].tolist() == pytest.approx([-math.log(vocab_size)] * 20)
    assert ranking.top_logprobs[2].tolist() == [0] + [-math.inf] * 19
    assert ranking.top_logprobs[3:].isnan().all()


@pytest.mark.parametrize(("count", "vocab_size"), [(-1, 300), (33, 300), (6, 5), (2.0, 300)])
def test_a_bad_count_of_ranks_is_named(count, vocab_size):
    with pytest.raises(ValueError, match=f"count is {count}; expected an integer from 0 to {min(32, vocab_size)}"):
        rank_logits(torch.zeros(1, PADDED), torch.tensor([0]), count, vocab_size=vocab_size)
