import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_gdp.layers import GDPMixer, PassContext
from megatron_gdp.models import GDPModel, build_model, preset
from megatron_gdp.models.groups import distributed, lone_groups
from megatron_gdp.ops.attention import AttentionCache
from megatron_gdp.ops.batch import Batch
from megatron_gdp.ops.mixer import MixerCache

TINY = preset("tiny")
VARIANTS = {
    "default": {},
    "qwen norm, floored decay": {"norm_before_gate": True, "norm_per_head": True, "gdp_g_clamp_value": 0.05},
    "state tracking": {"negative_eigenvalues": True, "decay": False, "convolution": False},
    "no attention or MLP": {"hybrid_layer_pattern": "MM", "ffn_hidden_size": None, "num_attention_heads": None},
    "no GDP": {"hybrid_layer_pattern": "*-", "mamba_num_heads": None, "position_embedding_type": "none"},
    "gated attention, tied": {
        "hybrid_layer_pattern": "M*",
        "attention_output_gate": True,
        "qk_layernorm": True,
        "rotary_percent": 0.5,
        "softmax_scale": 0.1,
        "norm_per_head": True,
        "shared_head_norm": True,
        "layernorm_zero_centered_gamma": True,
        "share_embeddings_and_output_weights": True,
    },
}


def rms(x, eps=1e-5):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def exact_mixer(x, weights, config):
    """The mixer's definition, token by token."""
    H, G, M = config.mamba_num_heads, config.mamba_num_groups, config.gdp_num_householder
    K, V = config.mamba_state_dim, config.mamba_head_dim
    z, vkq, b, a = (x @ weights["in_proj.weight"].T).split([H * V, M * H * V + (M + 1) * G * K, M * H, H], 1)
    if config.convolution:
        vkq = F.conv1d(F.pad(vkq.T, (3, 0)), weights["conv1d.weight"], groups=vkq.shape[1]).T
    vkq = F.silu(vkq)
    v, kq = vkq[:, : M * H * V].unflatten(1, (M, H, V)), vkq[:, M * H * V :].unflatten(1, (M + 1, G, K))
    kq = (kq * (kq.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(H // G, 2)
    beta = b.sigmoid().unflatten(1, (M, H)) * (2 if config.negative_eigenvalues else 1)
    g = -weights["A_log"].exp() * F.softplus(a + weights["dt_bias"]) if config.decay else 0 * a
    g = g.clamp(min=-(config.gdp_g_clamp_value or torch.inf))
    state, outputs = x.new_zeros(H, K, V), []
    for t in range(len(x)):
        state = state * g[t, :, None, None].exp()
        for m in range(M):
            error = v[t, m] - torch.einsum("hk,hkv->hv", kq[t, m], state)
            state = state + kq[t, m, :, :, None] * (beta[t, m, :, None] * error)[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", kq[t, M], state).flatten() / K**0.5)
    o, gate = (y.unflatten(1, (H if config.norm_per_head else G, -1)) for y in (torch.stack(outputs), F.silu(z)))
    normed = rms(o) * gate if config.norm_before_gate else rms(o * gate)
    return (normed * weights["norm.weight"].view(-1, normed.shape[2])).flatten(1) @ weights["out_proj.weight"].T


def exact_attention(x, weights, config):
    G, D, per_group = config.num_query_groups, config.kv_channels, config.num_attention_heads // config.num_query_groups
    heads = (x @ weights["linear_qkv.weight"].T).unflatten(1, (G, -1, D)).permute(1, 2, 0, 3)
    q, gate, k, v = heads.split([per_group, per_group * config.attention_output_gate, 1, 1], 1)
    if config.qk_layernorm:
        q, k = rms(q) * weights["q_layernorm.weight"], rms(k) * weights["k_layernorm.weight"]

    def turned(y):
        half = int(D * config.rotary_percent) // 2
        angles = torch.arange(len(x))[:, None] * config.rotary_base ** (-torch.arange(half).double() / half)
        pairs = torch.complex(y[..., :half], y[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag, y[..., 2 * half :]], -1)

    if config.position_embedding_type == "rope":
        q, k = turned(q), turned(k)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=config.softmax_scale, enable_gqa=True)
    if config.attention_output_gate:
        out = out * gate.sigmoid()
    return out.permute(2, 0, 1, 3).flatten(1) @ weights["linear_proj.weight"].T


def exact_logprobs(tokens, targets, weights, config):
    def under(prefix):
        return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}

    if config.layernorm_zero_centered_gamma:
        weights = {name: value + ("norm" in name and "mixer" not in name) for name, value in weights.items()}
    embedding = weights["embedding.word_embeddings.weight"]
    x = embedding[tokens]
    for i, kind in enumerate(config.hybrid_layer_pattern):
        layer = under(f"decoder.layers.{i}.")
        if kind == "M":
            x = x + exact_mixer(rms(x) * layer["norm.weight"], under(f"decoder.layers.{i}.mixer."), config)
        elif kind == "*":
            attention = under(f"decoder.layers.{i}.self_attention.")
            x = x + exact_attention(rms(x) * layer["input_layernorm.weight"], attention, config)
        else:
            gate, value = (rms(x) * layer["pre_mlp_layernorm.weight"] @ layer["mlp.linear_fc1.weight"].T).chunk(2, 1)
            x = x + (F.silu(gate) * value) @ layer["mlp.linear_fc2.weight"].T
    logits = (
        rms(x)
        * weights["decoder.final_norm.weight"]
        @ weights.get("output_layer.weight", embedding)[: config.vocab_size].T
    )
    return -F.cross_entropy(logits, targets, reduction="none")


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_and_gradients_agree_with_float64(device, variant):
    config = dataclasses.replace(TINY, vocab_size=200, init_method_std=0.06, **VARIANTS[variant])
    model = build_model(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter += torch.rand_like(parameter) - 0.5
    weights = {name: value.detach().cpu().double().requires_grad_() for name, value in model.named_parameters()}
    tokens, targets = torch.randint(200, (2, 40))
    targets[7] = -100
    got = model.logprobs(tokens.to(device), targets.to(device), Batch.uniform(1, 40, device))
    expected = exact_logprobs(tokens, targets, weights, config)
    torch.testing.assert_close(got.cpu().double(), expected, rtol=0, atol=0.15)
    got.sum().backward()
    expected.sum().backward()
    for name, parameter in model.named_parameters():
        if config.gdp_g_clamp_value and parameter.dtype == torch.float32:
            continue  # rounding puts some decays on the other side of the floor, where their gradient jumps to zero
        error = (parameter.grad.cpu() - weights[name].grad).norm() / weights[name].grad.norm()
        assert error < (0.25 if parameter.dtype == torch.float32 else 0.1), name


def test_forward_gives_minus_the_logprobs_and_unpadded_logits(device):
    model = build_model(dataclasses.replace(TINY, vocab_size=200))
    tokens, labels = torch.randint(200, (2, 3, 11), device=device)
    losses = model(tokens, None, None, labels=labels)
    logprobs = model.logprobs(tokens.flatten(), labels.flatten(), Batch.uniform(3, 11, device))
    assert torch.equal(losses, -logprobs.view(3, 11))
    logits = model(tokens)
    assert logits.shape == (3, 11, 200)
    torch.testing.assert_close(F.cross_entropy(logits.float().mT, labels, reduction="none"), losses)


def test_no_product_bypasses_our_gemm(device):
    """torch's own products may appear only in the CPU references, which take them in float64."""
    dtypes = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm", "linear", "matmul"):
                dtypes.add(args[0].dtype)
            return op(*args, **(kwargs or {}))

    model, tokens = build_model(TINY), torch.randint(256, (1, 9), device=device)
    with Products():
        (model(tokens, labels=tokens).sum() + model(tokens).sum()).backward()
    assert dtypes == (set() if device.type == "cuda" else {torch.float64})


@torch.no_grad()
def test_a_cached_prefill_and_steps_have_the_bits_of_the_whole_sequence(device):
    model, tokens = build_model(TINY), torch.randint(256, (30,), device=device)
    mixers = [module for module in model.modules() if isinstance(module, GDPMixer)]
    caches = {mixer.layer_number: MixerCache.allocate(mixer.shape, 2, 4, torch.bfloat16, device) for mixer in mixers}
    assert list(caches) == [1, 3]
    caches[5] = AttentionCache.allocate(model.decoder.layers[4].self_attention.shape, 2, torch.bfloat16, device)
    pages = torch.tensor([[0], [1]], dtype=torch.int32, device=device)
    pieces, at = [], 0
    for piece in tokens.split([21, 1, 4, 4]):
        segments = torch.tensor([[0, len(piece), 1, at, at, len(piece)]], dtype=torch.int32, device=device)
        pieces.append(model.hidden_states(piece, PassContext(Batch(segments, 4, pages=pages), caches)))
        at += len(piece)
    assert torch.equal(torch.cat(pieces), model.hidden_states(tokens, PassContext(Batch.uniform(1, 30, device))))


def test_building_depends_on_the_seed_alone_and_leaves_no_trace(device):
    torch.manual_seed(5)
    expected = torch.rand(3, device=device)
    torch.manual_seed(5)
    first = build_model(TINY, seed=1)
    assert torch.equal(torch.rand(3, device=device), expected)
    assert not torch.distributed.is_initialized()
    assert {parameter.device for parameter in first.parameters()} == {device}
    assert all(map(torch.equal, first.parameters(), build_model(TINY, seed=1).parameters()))
    assert not torch.equal(first.output_weight, build_model(TINY, seed=2).output_weight)


def test_800m_is_initialised_on_the_device():
    with distributed(), torch.device("meta"):
        model = GDPModel(preset("800m"), lone_groups())
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == 880_142_592


@pytest.mark.parametrize(
    ("tokens", "targets", "message"),
    [
        ([1, 200], [1, 1], "tokens has token id 200"),
        ([-1, 2], [1, 1], "tokens has token id -1"),
        ([1, 2], [-100, 255], "targets has token id 255"),
        ([1, 2], [1], "targets has shape"),
        ([1.0, 2.0], [1, 1], "tokens has dtype"),
    ],
)
def test_bad_tokens_are_named(device, tokens, targets, message):
    model = build_model(dataclasses.replace(TINY, vocab_size=200))
    with pytest.raises(ValueError, match=message):
        model.logprobs(*(torch.tensor(ids, device=device) for ids in (tokens, targets)), Batch.uniform(1, 2, device))


def test_forward_names_its_own_arguments(device):
    model, ids = build_model(TINY), torch.tensor([[1, 2]], device=device)
    with pytest.raises(ValueError, match="input_ids has token id 256"):
        model(ids + 254, labels=ids)
    with pytest.raises(ValueError, match="labels has token id 256"):
        model(ids, labels=ids + 254)


@pytest.mark.parametrize("offsets", [[0, 3], [0, 5], [1, 5], [0, 6, 4]])
def test_a_batch_that_does_not_cover_the_tokens_is_named(device, offsets):
    model, tokens, table = build_model(TINY), torch.arange(4, device=device), torch.tensor(offsets, device=device)
    with pytest.raises(ValueError, match="batch has sequences.*cover the 4 tokens"):
        model.logprobs(tokens, tokens, Batch.from_offsets(table))
    with pytest.raises(ValueError, match="batch is a Tensor"):
        model.logprobs(tokens, tokens, table)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("hidden_size", 0, "hidden_size is 0"),
        ("vocab_size", "256", "vocab_size is '256'"),
        ("decay", "no", "decay is 'no'"),
        ("layernorm_epsilon", None, "layernorm_epsilon is None"),
        ("gdp_g_clamp_value", -1.0, "gdp_g_clamp_value is -1.0"),
        ("dtype", "float32", "dtype is 'float32'"),
        ("hybrid_layer_pattern", "ME", "MoE"),
        ("kv_channels", None, "attention layers, which need kv_channels"),
        ("num_query_groups", 3, "groups"),
        ("position_embedding_type", "yarn", "position_embedding_type is 'yarn'"),
        ("rotary_percent", 0.1, "rotary_percent is 0.1"),
        ("mamba_num_groups", 3, "groups"),
    ],
)
def test_bad_configurations_are_named(field, value, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(TINY, **{"hybrid_layer_pattern": "M*-", field: value})


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(ValueError, match="'tiny' or '800m'"):
        preset("huge")
    with pytest.raises(ValueError, match=r"config is 'tiny'.*preset\("):
        build_model("tiny")
