"""Our mixer in Megatron's hybrid stack, and our checkpoints beside Megatron's real modules."""

import contextlib
import dataclasses
import importlib.util
import sys
from argparse import Namespace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.extensions import transformer_engine as te
from megatron.core.inference.config import MambaInferenceStateConfig
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm import gdp_context_parallel
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import nn

from megatron_gdp.layers import PassContext
from megatron_gdp.models import build_model, load_checkpoint, preset, save_megatron
from megatron_gdp.models.groups import distributed
from megatron_gdp.models.hybrid import DropInLayer, Norm, gdp_local_stack_spec, get_gdp_hybrid_stack_spec
from megatron_gdp.ops.batch import Batch
from megatron_gdp.training.megatron_lm import pretrain_environment
from megatron_gdp.training.ranks import join_job
from tests.unit_tests.parallel.conftest import on_ranks  # noqa: F401

TINY = dataclasses.replace(preset("tiny"), hybrid_layer_pattern="M*-", qk_layernorm=True, init_method_std=0.05)
SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "gated_delta_product_stack_spec"]


@pytest.fixture(autouse=True, scope="module")
def megatron():
    with distributed(), pretrain_environment(), torch.compiler.set_stance("force_eager"):
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield
        tensor_parallel.get_cuda_rng_tracker().reset()
        parallel_state.destroy_model_parallel()


class GatedNorm(nn.Module):
    """The parameter of mamba-ssm's gated norm."""

    def __init__(self, width, device, dtype, **options):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype))


@contextlib.contextmanager
def their_module():
    """A second copy of Megatron's module, told that its kernels are installed. No test calls them."""
    found = importlib.util.find_spec("megatron.core.ssm.gated_delta_product")
    module = importlib.util.module_from_spec(found)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "mamba_ssm.ops.triton.layernorm_gated", SimpleNamespace(RMSNorm=GatedNorm))
        found.loader.exec_module(module)
    vars(module).update(HAVE_FLA=True, chunk_gated_delta_product=None)
    module.check_fla_sequence_packing_support = lambda: (True, None)
    with mock.patch.object(gdp_context_parallel, "HAVE_EINOPS", True):
        yield module


@pytest.fixture(scope="module")
def their_mixer():
    with their_module() as module:
        yield module


def hybrid(config, spec=gdp_local_stack_spec, **fields):
    model = HybridModel(
        config.transformer_config(mtp_num_layers=config.mtp_num_layers, **fields),
        spec,
        config.padded_vocab_size,
        max_sequence_length=64,
        hybrid_layer_pattern=config.unified_pattern,
        position_embedding_type=config.position_embedding_type,
        rotary_percent=config.rotary_percent,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    return model.to(torch.cuda.current_device())


def their_spec(module, layers):
    """`layers` is "te", or "local" with the norms stored by themselves, or "renamed" to be stored as TE's."""
    if layers == "te" and not te.HAVE_TE:
        pytest.skip("needs Transformer Engine")
    stack = get_gdp_hybrid_stack_spec(use_te=layers == "te")
    parts, replace = stack.submodules, dataclasses.replace
    linears = (tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear)
    linears = (te.TELayerNormColumnParallelLinear, te.TERowParallelLinear) if layers == "te" else linears
    mixer = ModuleSpec(module.GatedDeltaProductMixer, submodules=module.GatedDeltaProductMixerSubmodules(*linears))
    inner = MambaLayerSubmodules(mixer=mixer) if layers == "te" else replace(parts.mamba_layer.submodules, mixer=mixer)
    changed = {"mamba_layer": ModuleSpec(MambaLayer, submodules=inner)}
    if layers == "local":
        for name, layer in (
            changed | {name: getattr(parts, name) for name in ("attention_layer", "mlp_layer")}
        ).items():
            changed[name] = replace(layer, submodules=replace(layer.submodules, sharded_state_dict_keys_map={}))
    return replace(stack, submodules=replace(parts, **changed))


def sharded(model):
    return {"model": model.sharded_state_dict(metadata={"dp_cp_group": torch.distributed.group.WORLD})}


def load_into(theirs, ours, folder, layout="te"):
    save_megatron(ours, None, folder, layout)
    theirs.load_state_dict(dist_checkpointing.load(sharded(theirs), str(folder / "release"))["model"])
    return theirs


@torch.no_grad()
def scrambled(model):
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.2 if weight.dim() == 1 else 0.01)
    return model


def to_hold_weights(config, spec):
    with mock.patch.object(torch.cuda, "is_available", lambda: True):  # TE asks, even if nothing is computed
        return scrambled(hybrid(config, spec))


def by_local_name(model):
    """TE's layers hold a norm in the linear layer after it."""
    renames = {
        "mixer.in_proj.layer_norm_": "norm.",
        "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
        "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    }
    named = dict(model.named_parameters())
    for fused, alone in renames.items():
        named = {name.replace(fused, alone): weight for name, weight in named.items()}
    return named


def assert_same_weights(ours, theirs):
    left, right = map(by_local_name, (ours, theirs))
    assert left.keys() == right.keys()
    assert [name for name in left if not torch.equal(left[name].float(), right[name].float())] == []


def distance(got, expected):
    return (got.float() - expected.float()).norm() / expected.float().norm()


@pytest.mark.parametrize(("layers", "mhc"), [("local", False), ("renamed", False), ("renamed", True), ("te", False)])
def test_checkpoints_go_both_ways_with_megatrons_mixer(their_mixer, tmp_path, layers, mhc):
    config = dataclasses.replace(TINY, enable_mhc_connections=mhc, mtp_num_layers=2)
    theirs = to_hold_weights(config, their_spec(their_mixer, layers))
    assert any(isinstance(module, their_mixer.GatedDeltaProductMixer) for module in theirs.modules())
    args = Namespace(**vars(config), spec=SPEC, bf16=True, tokenizer_type="NullTokenizer", group_query_attention=True)
    vars(args).update(untie_embeddings_and_output_weights=True, normalization="RMSNorm", swiglu=True)
    vars(args).update(softmax_type="vanilla", mhc_norm_eps_inside_sqrt=True, mhc_keep_mappings_in_fp32=True)
    dist_checkpointing.save(sharded(theirs) | {"args": args}, str(tmp_path))
    ours, _ = load_checkpoint(tmp_path)
    assert ours.model_config == config
    assert_same_weights(ours, theirs)
    load_into(theirs, scrambled(ours), tmp_path / "export", "local" if layers == "local" else "te")
    assert_same_weights(ours, theirs)
    assert_same_weights(load_checkpoint(tmp_path / "export")[0], theirs)


@pytest.mark.parametrize("layers", ["renamed", "te"])
def test_a_run_changes_its_spec_and_back_with_no_conversion(their_mixer, tmp_path, layers):
    theirs = to_hold_weights(TINY, their_spec(their_mixer, layers))
    ours = to_hold_weights(TINY, get_gdp_hybrid_stack_spec(use_te=layers == "te"))
    # The distributed optimizer stores its state by position, in a buffer for each dtype.
    layouts = [[(name, weight.dtype) for name, weight in by_local_name(model).items()] for model in (ours, theirs)]
    assert layouts[0] == layouts[1]
    for writer, reader, folder in ((theirs, ours, tmp_path / "theirs"), (ours, theirs, tmp_path / "ours")):
        folder.mkdir()
        dist_checkpointing.save(sharded(scrambled(writer)), str(folder))
        reader.load_state_dict(dist_checkpointing.load(sharded(reader), str(folder))["model"])
        assert_same_weights(ours, theirs)


def compare_shards(folder, sequence_parallel):
    with join_job(tensor_model_parallel_size=2) as groups, pretrain_environment(), their_module() as module:
        tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
        config, replace = dataclasses.replace(TINY, hybrid_layer_pattern="M"), dataclasses.replace
        layers = gdp_local_stack_spec.submodules
        layers = replace(layers, mamba_layer=replace(layers.mamba_layer, module=DropInLayer))
        theirs, ours, gathering = (
            hybrid(config, spec, tensor_model_parallel_size=2, sequence_parallel=sequence_parallel)
            for spec in (
                their_spec(module, "renamed"),
                replace(gdp_local_stack_spec, submodules=layers),
                gdp_local_stack_spec,
            )
        )
        metadata = {"dp_cp_group": groups.dp_cp}
        dist_checkpointing.save(theirs.sharded_state_dict(metadata=metadata), folder)
        x, results = torch.randn(8, 2, 128, device=torch.cuda.current_device()).bfloat16(), []
        torch.distributed.broadcast(x, 0)
        x = (x.chunk(2)[groups.tp.rank()] if sequence_parallel else x).requires_grad_()
        for model in (ours, gathering):
            model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(metadata=metadata), folder))
            mixer = model.decoder.layers[0].mixer
            y, _ = mixer(x)
            results.append([y, *torch.autograd.grad(y.float().square().sum(), [x, mixer.in_proj.weight])])
        assert_same_weights(ours, theirs)
        assert all(distance(*pair) < 0.02 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_rank_holds_the_shards_of_megatrons_mixer(on_ranks, tmp_path, sequence_parallel):  # noqa: F811
    on_ranks(2, compare_shards, str(tmp_path), sequence_parallel)


@pytest.mark.parametrize("options", [{}, {"attention_output_gate": True, "rotary_percent": 0.5}])
@torch.no_grad()
def test_megatrons_attention_mlp_and_mtp_compute_what_ours_do(tmp_path, device, options):
    config = dataclasses.replace(TINY, mtp_num_layers=1, **options)
    ours = scrambled(build_model(config))
    theirs = load_into(hybrid(config), ours, tmp_path)
    tokens, drafted = torch.randint(256, (1, 24), device=device), []
    theirs.mtp.layers[0].final_layernorm.register_forward_hook(lambda _, inputs, output: drafted.append(output))
    positions = torch.arange(24, device=device)[None]
    theirs(tokens, positions, None, labels=tokens, loss_mask=torch.ones_like(tokens).float())
    assert distance(theirs(tokens, positions, None, compute_mtp_loss=False), ours(tokens)) < 0.03
    context = PassContext(Batch.uniform(1, 24, device))
    state = ours.mtp(ours.embed(tokens[0].roll(-1)), ours.hidden_states(tokens[0], context), context)
    assert distance(drafted[0][:-1, 0], state[:-1]) < 0.03


def test_packed_sequences_are_kept_apart(device):
    model = hybrid(dataclasses.replace(TINY, hybrid_layer_pattern="MM", position_embedding_type="none"))
    tokens, offsets = torch.randint(256, (1, 24), device=device), torch.tensor([0, 7, 24], device=device).int()

    def hidden(tokens, **packing):
        return model.decoder(model.embedding(tokens, None), None, **packing)

    packed = hidden(tokens, packed_seq_params=PackedSeqParams("thd", offsets, offsets, total_tokens=24))
    assert torch.equal(packed[7:], hidden(tokens[:, 7:])) and not torch.equal(packed[7:], hidden(tokens)[7:])


@pytest.mark.parametrize(
    "fields",
    [
        {"recompute_granularity": "selective", "recompute_modules": ["gdp_in_proj", "gdp_qkv", "moe"]},
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    ],
)
def test_recomputation_beside_moe_layers_keeps_the_gradients(device, fields):
    config = dataclasses.replace(TINY, hybrid_layer_pattern="M-")
    moe = {"num_moe_experts": 2, "moe_router_load_balancing_type": "none"}
    with mock.patch.object(type(config), "unified_pattern", "ME"):
        plain, recomputing = hybrid(config, **moe), hybrid(config, **moe, **fields)
    recomputing.load_state_dict(plain.state_dict())
    tokens = torch.randint(256, (2, 12), device=device)
    for model in (plain, recomputing):
        model(tokens, None, None, labels=tokens).sum().backward()
    for (name, weight), other in zip(plain.named_parameters(), recomputing.parameters(), strict=True):
        assert weight.grad.any() and torch.equal(weight.grad, other.grad), name


def test_a_layer_norm_stays_one():
    assert isinstance(Norm(TINY.transformer_config(normalization="LayerNorm"), 128, 1e-5).bias, nn.Parameter)


def test_megatrons_engine_is_sent_to_llm(device):
    model, tokens = hybrid(TINY), torch.zeros(1, 4, dtype=torch.long, device=device)
    with pytest.raises(ValueError, match="megatron_gdp.LLM"):
        MambaInferenceStateConfig.from_model(model)
    with pytest.raises(ValueError, match="StaticInferenceContext.*megatron_gdp.LLM"):
        model(tokens, None, None, inference_context=StaticInferenceContext(1, 8))


def test_what_cannot_be_honoured_is_named(tmp_path):
    with pytest.raises(ValueError, match="gdp_cutedsl_kernel=True"):
        hybrid(TINY, gdp_cutedsl_kernel=True)
    with pytest.raises(ValueError, match="no flags for negative_eigenvalues=True"):
        save_megatron(build_model(dataclasses.replace(TINY, negative_eigenvalues=True)), None, tmp_path / "export")
    assert not any(tmp_path.iterdir())
