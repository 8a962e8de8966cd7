import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.transformer.module import Float16Module

from megatron_gdp import LLM
from megatron_gdp.layers import GDPMixer, PassContext, RMSNorm
from megatron_gdp.models import build_model, preset
from megatron_gdp.ops.batch import Batch
from megatron_gdp.specs import gdp_mixer_spec, gdp_stack_spec
from megatron_gdp.training.ranks import join_job

TINY = preset("tiny")


@pytest.fixture(scope="module")
def groups():
    with join_job() as groups:
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield groups


def config(**overrides):
    return TINY.transformer_config(use_cpu_initialization=not torch.cuda.is_available(), **overrides)


def stock_model(groups, pattern=TINY.hybrid_layer_pattern, spec=gdp_stack_spec, positions=None, **overrides):
    settings = config(**{"num_layers": len(pattern)} | overrides)
    return HybridModel(settings, spec, 256, 1024, pattern, pg_collection=groups, **positions or {})


def states(stock, tokens):
    found = stock(tokens, None, None, output_processor=lambda hidden_states, **_: hidden_states)
    return found.transpose(0, 1).flatten(0, 1)


def hidden(device, length, sequences=1):
    return torch.randn(length, sequences, TINY.hidden_size, device=device).bfloat16()


def packing(offsets, **fields):
    return PackedSeqParams(qkv_format="thd", cu_seqlens_q=torch.tensor(offsets, dtype=torch.int32), **fields)


def test_stock_hybrid_model_has_the_hidden_states_of_ours_and_trains(groups, device):
    ours, stock = build_model(TINY, seed=1), stock_model(groups, spec=TINY.stack_spec())
    with pytest.raises(ValueError, match="model is a HybridModel.*state_dict into build_model"):
        LLM(stock)
    ours.load_state_dict(stock.state_dict())
    tokens = torch.randint(256, (3, 21), device=device)
    expected = ours.hidden_states(tokens.flatten(), PassContext(Batch.uniform(3, 21, device)))
    assert torch.equal(states(stock, tokens), expected)
    with torch.compiler.set_stance("force_eager"):  # for Megatron's own cross-entropy
        losses = stock(tokens, None, None, labels=tokens.roll(-1, 1))
        losses.sum().backward()
    torch.testing.assert_close(losses, ours(tokens, labels=tokens.roll(-1, 1)), rtol=0, atol=0.02)
    assert all(parameter.grad.any() for parameter in stock.parameters())


def test_the_rope_of_a_stock_hybrid_model_is_applied(groups, device):
    positions = {"position_embedding_type": "rope", "rotary_base": 50, "rotary_percent": 0.5}
    settings = dataclasses.replace(TINY, hybrid_layer_pattern="*-", init_method_std=0.1, **positions)
    ours, tokens = build_model(settings), torch.randint(256, (2, 40), device=device)
    expected = ours.hidden_states(tokens.flatten(), PassContext(Batch.uniform(2, 40, device))).float()

    def error(**options):
        stock = stock_model(groups, "*-", **options)
        stock.load_state_dict(ours.state_dict())
        if device.type == "cpu" and hasattr(stock, "rotary_pos_emb"):  # Megatron caches its tables on a GPU only
            stock.rotary_pos_emb.forward = lambda length, **_: stock.rotary_pos_emb.get_emb(length)
        return (states(stock, tokens) - expected).norm() / expected.norm()

    # Megatron's frequencies are rounded to fp32.
    assert error(positions=positions) < 0.002 and error() > 0.2
    with pytest.raises(ValueError, match="both the model's position_embedding_type and the spec's rope"):
        error(positions=positions, spec=settings.stack_spec())


def test_yarn_is_refused(groups):
    settings = config()
    yarn = {"rotary_scaling_factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0}
    yarn |= {"mscale": 1.0, "mscale_all_dim": 0.0, "correction_range_round_to_int": True}
    vars(settings).update({f"yarn_{name}": value for name, value in yarn.items()})
    with (
        mock.patch("megatron.core.models.hybrid.hybrid_model.YarnRotaryEmbedding"),  # needs a GPU
        pytest.raises(ValueError, match="yarn_rotary_scaling_factor=4.0"),
    ):
        HybridModel(settings, gdp_stack_spec, 256, 1024, "M-M-*-", position_embedding_type="yarn", pg_collection=groups)


def test_tied_embeddings_add_both_gradients_to_main_grad(groups, device):
    untied = build_model(TINY, groups=groups)
    tied = build_model(dataclasses.replace(TINY, share_embeddings_and_output_weights=True), groups=groups)
    assert tied.output_weight is tied.embedding.word_embeddings.weight
    untied.output_weight.data.copy_(untied.embedding.word_embeddings.weight)
    tied.load_state_dict(untied.state_dict(), strict=False)
    tokens = torch.randint(256, (2, 20), device=device)
    for model in (untied, tied):
        settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        wrapped = DistributedDataParallel(model.config, settings, model)
        for row in tokens.split(1):
            wrapped(row, labels=row.roll(-1, 1)).sum().backward()
    both = untied.output_weight.main_grad + untied.embedding.word_embeddings.weight.main_grad
    torch.testing.assert_close(tied.output_weight.main_grad, both)


def test_columns_of_a_batch_and_packed_sequences_equal_each_alone(groups, device):
    stack = stock_model(groups).decoder
    x = hidden(device, 19, 3)
    assert torch.equal(stack(x, None), torch.cat([stack(column, None) for column in x.split(1, 1)], 1))
    x = hidden(device, 40)
    alone = torch.cat([stack(part, None) for part in x.split([1, 22, 17])])
    assert torch.equal(stack(x, None, packed_seq_params=packing([0, 1, 1, 23, 40])), alone)
    assert torch.equal(stack(x, None, packed_seq_params=packing([0, 1, 23], total_tokens=40)), alone)
    padded = packing([0, 1, 20, 30], cu_seqlens_q_padded=torch.tensor([0, 1, 23, 40]))
    assert torch.equal(stack(x, None, packed_seq_params=padded), alone)


def test_the_batch_is_described_once_a_pass(groups, device):
    stack = stock_model(groups).decoder
    with mock.patch.object(Batch, "packed", wraps=Batch.packed) as packed:
        stack(hidden(device, 8), None, packed_seq_params=packing([0, 3, 8]))
    assert packed.call_count == 1


def test_the_mixer_alone_in_megatrons_layer(groups, device):
    parts = MambaLayerSubmodules(norm=RMSNorm, mixer=gdp_mixer_spec, mamba_bda=get_bias_dropout_add)
    layer = MambaLayer(config(), parts, pg_collection=groups)
    x = hidden(device, 19, 2)
    mixed, bias = layer.mixer(layer.norm(x))
    assert bias is None and torch.equal(layer(x), x + mixed)
    joined = layer(torch.cat(x.split(1, 1)), packed_seq_params=packing([0, 19, 38]))
    assert torch.equal(joined, torch.cat(layer(x).split(1, 1)))


def test_initialisation_is_megatrons_and_decays_stay_fp32(groups):
    settings = config(mamba_num_heads=1024, mamba_head_dim=16)
    mixer = Float16Module(settings, GDPMixer(settings, 16, 1, groups)).module.requires_grad_(False)
    assert mixer.A_log.dtype == mixer.dt_bias.dtype == torch.float32
    rates, steps = mixer.A_log.exp(), F.softplus(mixer.dt_bias).log10()
    assert 0 < rates.min() < 0.5 and 15.5 < rates.max() <= 16 and rates.mean().item() == pytest.approx(8, abs=0.6)
    assert -3.001 < steps.min() < -2.9 and -1.1 < steps.max() < -0.999
    assert steps.mean().item() == pytest.approx(-2, abs=0.1)
    assert mixer.in_proj.weight.float().std().item() == pytest.approx(0.02, rel=0.02)
    assert mixer.out_proj.weight.float().std().item() == pytest.approx(0.02 / settings.num_layers**0.5, rel=0.02)
    assert mixer.conv1d.weight.abs().max() == 0.5 and (mixer.norm.weight == 1).all()


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"hidden_dropout": 0.1}, "hidden_dropout=0.1"),
        ({"normalization": "LayerNorm"}, "normalization"),
        ({"activation_func": F.gelu}, "activation_func=gelu"),
        ({"add_bias_linear": True}, "add_bias_linear"),
        ({"params_dtype": torch.float32, "bf16": False}, "params_dtype"),
        ({"fp32_residual_connection": True}, "fp32_residual_connection"),
        ({"tensor_model_parallel_size": 2, "num_attention_heads": 2}, "tensor_model_parallel_size=2"),
        ({"context_parallel_size": 2}, "context_parallel_size=2"),
        ({"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.bfloat16}, "pipeline_model_parallel_size=2"),
        ({"recompute_granularity": "selective", "recompute_modules": ["mlp"]}, "'mlp' in recompute_modules"),
        ({"mamba_num_heads": None}, "mamba_num_heads"),
        ({"pattern": "M-MG"}, "'G'"),
        ({"pattern": "M-*-", "window_size": (64, 0)}, "window_size"),
        ({"pattern": "M-*-", "attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"pattern": "M-*-", "add_qkv_bias": True}, "add_qkv_bias"),
        ({"pattern": "M-*-", "rotary_interleaved": True}, "rotary_interleaved"),
        ({"pattern": "M-*-", "softmax_type": "learnable"}, "softmax_type"),
        ({"pattern": "M-M-/M", "num_layers": 4}, "mtp_num_layers"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(groups, overrides, name):
    with pytest.raises(ValueError, match=name):
        stock_model(groups, **overrides)


@pytest.mark.parametrize("names", [["gdp_qkv"], ["gdp_in_proj", "gdp_qkv"]])
def test_selective_recompute_keeps_less_and_changes_no_bit(groups, device, names):
    plain = stock_model(groups, "M").decoder
    frugal = stock_model(groups, "M", recompute_granularity="selective", recompute_modules=names).decoder
    frugal.load_state_dict(plain.state_dict())
    x, kept, results = hidden(device, 20, 2).requires_grad_(), {plain: [], frugal: []}, []
    for stack, saved in kept.items():
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            y = stack(x, None)
        results.append([y, *torch.autograd.grad(y.float().square().sum(), [x, *stack.parameters()])])
    assert all(map(torch.equal, *results)) and len(kept[frugal]) < len(kept[plain])
    projected = (40, frugal.layers[0].mixer.shape.projection_width)
    assert any(tensor.shape == projected for tensor in kept[frugal]) == ("gdp_in_proj" not in names)


def test_a_group_of_another_size_than_the_configuration_says_is_refused(groups):
    with pytest.raises(ValueError, match="tensor_model_parallel_size=1 with a tp group of 2"):
        GDPMixer(config(), 16, 1, ProcessGroupCollection(tp=mock.Mock(size=lambda: 2)))


def test_bad_passes_are_named(groups, device):
    stack, x = stock_model(groups).decoder, hidden(device, 8)
    with pytest.raises(ValueError, match="cu_seqlens"):
        stack(x, None, packed_seq_params=packing([0, 5, 7]))
    with pytest.raises(ValueError, match="batch size of 1"):
        stack(hidden(device, 8, 2), None, packed_seq_params=packing([0, 8]))
    with pytest.raises(ValueError, match="hidden_states has shape"):
        stack(x[..., :5], None)
    for module in (stack, stack.layers[0].mixer):
        with pytest.raises(ValueError, match="hidden_states has dtype torch.float32"):
            module(x.float(), None)
    with pytest.raises(ValueError, match="packed_seq_params is a Tensor"):
        stack(x, None, packed_seq_params=torch.tensor([0, 8]))
    with pytest.raises(TypeError, match="cu_seqlens_q must be"):
        stack(x, None, packed_seq_params=PackedSeqParams(total_tokens=8))
    with pytest.raises(ValueError, match="LLM"):
        stack(x, None, inference_context=object())
