"""What training computes for each head, against what drafting will compute and against the formulas."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from megatron_gdp.layers import PassContext
from megatron_gdp.layers.drafts import DRAFTERS, branches
from megatron_gdp.models import ModelConfig, build_model, preset
from megatron_gdp.ops import AttentionCache, Batch
from megatron_gdp.training import draft_losses
from megatron_gdp.training.batches import MicroBatch
from megatron_gdp.training.draft_losses import Lines

# Two lines of 24 tokens. The sequence under test starts in the middle of the second.
LENGTH, OFFSETS, START, STOP = 24, [0, 9, 24, 29, 45, 48], 29, 45
STEPS, BLOCK = 3, 4
ANCHORS = [[0, 7, 12, 23], [2, 6, 13, 19]]
# Large weights make attention sharp, so that a wrong position or mask shows.
BASE = dataclasses.replace(
    preset("tiny"), hybrid_layer_pattern="M*-", init_method_std=0.1, mtp_num_layers=2, dspark_block_size=BLOCK
)
VARIANTS = {
    "plain": {},
    "mhc-without-rope": {"enable_mhc_connections": True, "position_embedding_type": "none"},
    "gated": {"attention_output_gate": True, "qk_layernorm": True, "rotary_percent": 0.5, "softmax_scale": 0.3},
}


@functools.cache
def model_of(variant):
    config = dataclasses.replace(BASE, dspark_num_layers=2, vocab_size=250, **VARIANTS[variant])
    return build_model(functools.reduce(ModelConfig.with_drafter, DRAFTERS, config))


def inputs(model, name, tokens=None):
    """The arguments that every function of a head's training starts with."""
    tokens = torch.randint(250, [48], generator=torch.Generator().manual_seed(0)) if tokens is None else tokens
    labels, offsets = tokens.roll(-1), torch.tensor(OFFSETS)
    labels[offsets[1:] - 1] = -100
    lines = Lines.of(MicroBatch(tokens[None], labels[None], offsets), LENGTH, model.output_weight.device)
    with torch.no_grad():
        return model.features(lines.tokens, PassContext(lines.batch), name), model.embed(lines.tokens), lines


class Drafting:
    """One sequence in a head's caches."""

    def __init__(self, head, device):
        self.device = device
        self.caches = {
            a.layer_number: AttentionCache.allocate(a.shape, 1, torch.bfloat16, device) for a in head.attentions()
        }

    def at(self, position, count):
        table = functools.partial(torch.tensor, dtype=torch.int32, device=self.device)
        batch = Batch(table([[0, count, 0, position, position, count]]), BLOCK, count > BLOCK, table([[0]]))
        return PassContext(batch, self.caches)


def assert_close(ours, theirs):
    assert (ours.float() - theirs.float()).norm() < 0.02 * theirs.float().norm()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["mtp", "eagle"])
@torch.no_grad()
def test_unrolled_training_computes_the_drafts_of_a_chain(variant, name, device):
    model = model_of(variant)
    head, (features, embedded, lines) = model.draft_head(name), inputs(model, name)
    trained, states = draft_losses.unrolled_rows(head, features, embedded, lines, STEPS), head.read(features)
    if name == "mtp":
        assert torch.equal(draft_losses.mtp_rows(head, features, embedded, lines)[0], trained[0])
    for row in (START + 1, START + 11):
        drafting, state = Drafting(head, device), states[row, None]
        head.write(embedded[START + 1 : row + 1], states[START:row], drafting.at(0, row - START))
        for step in range(STEPS):
            state = head(embedded[row + step + 1, None], state, drafting.at(row - START + step, 1))
            (assert_close if step else functools.partial(torch.testing.assert_close, rtol=0, atol=0))(
                head.readout(state)[0], trained[step][row]
            )


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_dspark_trains_on_the_blocks_that_it_drafts(variant, device):
    model = model_of(variant)
    head, (features, embedded, lines) = model.dspark, inputs(model, "dspark")
    trained = draft_losses.dspark_rows(head, features, embedded, lines, torch.tensor(ANCHORS, device=device))
    drafting, written = Drafting(head, device), START
    for index in (1, 2, 3):
        row = LENGTH + ANCHORS[1][index]
        head.write(features.auxiliary[written:row], drafting.at(written - START, row - written))
        drafted, written = head.block(embedded[row, None], drafting.at(row - START, BLOCK)), row
        assert_close(drafted, trained.view(2, 4, BLOCK, -1)[1, index])


def loss_of(model, name, *arguments):
    if name == "mtp":
        return draft_losses.mtp_loss(model, *arguments)
    if name == "eagle":
        return draft_losses.unrolled_loss(model, model.eagle, *arguments, STEPS)
    return draft_losses.dspark_loss(model, model.dspark, *arguments, torch.tensor(ANCHORS, device=arguments[1].device))


def pairs(ahead):
    """Each row that has a token `ahead` of it in its own sequence."""
    return [row for start, stop in zip(OFFSETS, OFFSETS[1:], strict=False) for row in range(start, stop - ahead)]


@torch.no_grad()
def test_the_losses_follow_their_formulas(device):
    model = model_of("plain")

    def logits(hidden):
        return hidden.float() @ model.output_weight[:250].float().T

    features, embedded, lines = arguments = inputs(model, "mtp")
    tokens, wanted = lines.tokens, logits(features.hidden).softmax(1)
    terms = [
        sum(F.cross_entropy(logits(hidden[row]), tokens[row + depth + 1]) for row in pairs(depth + 1))
        for depth, hidden in enumerate(draft_losses.mtp_rows(model.mtp, *arguments), 1)
    ]
    loss, score = loss_of(model, "mtp", *arguments)
    assert float(loss) == pytest.approx(float(sum(terms) / 2), rel=1e-3)
    assert score.targets.tolist() == [len(pairs(2)), len(pairs(3))]

    arguments = inputs(model, "eagle")
    terms = [
        0.8 ** (step - 1) * F.cross_entropy(logits(hidden[row]), wanted[row + step])
        for step, hidden in enumerate(draft_losses.unrolled_rows(model.eagle, *arguments, STEPS), 1)
        for row in pairs(step + 1)
    ]
    assert float(loss_of(model, "eagle", *arguments)[0]) == pytest.approx(float(sum(terms) / 2.44), rel=1e-3)

    arguments, head, terms = inputs(model, "dspark"), model.dspark, []
    blocks = draft_losses.dspark_rows(head, *arguments, torch.tensor(ANCHORS, device=device)).view(8, BLOCK, -1)
    weights = (-torch.arange(BLOCK) / BLOCK).exp().tolist()
    for block, anchor in zip(blocks, ANCHORS[0] + [LENGTH + column for column in ANCHORS[1]], strict=True):
        for k in (k for k in range(BLOCK) if anchor in pairs(k + 1)):
            before = head.markov_embedding.weight[tokens[anchor + k]].float()
            drafted = logits(block[k]) + head.markov_proj.weight[:250].float() @ before
            distance = (drafted.softmax(0) - wanted[anchor + k]).abs().sum()
            confidence = (head.confidence_proj.weight[0].float() @ torch.cat([block[k], before])).sigmoid()
            assert float(head.confidence(block[k], tokens[anchor + k])) == pytest.approx(float(confidence), abs=4e-3)
            entropy = F.cross_entropy(drafted, tokens[anchor + k + 1])
            terms.append(
                weights[k] * (0.1 * entropy + 0.9 * distance + F.binary_cross_entropy(confidence, 1 - distance / 2))
            )
    expected = float(sum(terms)) / sum(weights) * 48 / 8
    assert float(loss_of(model, "dspark", *arguments)[0]) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("name", DRAFTERS)
@torch.no_grad()
def test_packed_sequences_do_not_leak(name):
    """Then a sum over sequences changes by the same amount with one of them, whatever its neighbours are."""
    model, (a, b) = model_of("plain"), torch.randint(250, [2, 48])
    inside = (torch.arange(48) >= START) & (torch.arange(48) < STOP)
    aa, ab, ba, bb = (
        loss_of(model, name, *inputs(model, name, torch.where(inside, own, others)))[1].loss
        for own in (a, b)
        for others in (a, b)
    )
    assert (aa != ba).all() and (aa != ab).all()
    torch.testing.assert_close(aa - ba, ab - bb, rtol=0, atol=2e-4)  # the sums' own rounding


@pytest.mark.parametrize("name", ["eagle", "dspark"])
def test_gradients_repeat_and_come_out_alike_in_pieces(name, monkeypatch):
    model = model_of("gated")
    arguments, parameters = inputs(model, name), list(model.draft_head(name).parameters())

    def gradients():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
            loss, _ = loss_of(model, name, *arguments)
        return torch.autograd.grad(loss, parameters), sum(shape[-1:] == (250,) for shape in kept)

    whole, kept_logits = gradients()
    assert all(map(torch.equal, whole, gradients()[0])) and kept_logits
    monkeypatch.setattr(draft_losses, "MAX_LOGITS", 256 * 20)
    monkeypatch.setattr(branches, "MAX_SCORES", 2000)
    pieces, kept_logits = gradients()
    assert not kept_logits
    for ours, theirs in zip(pieces, whole, strict=True):
        assert_close(ours, theirs)
