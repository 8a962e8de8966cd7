"""Megatron's wrappers of Transformer Engine's layers, and the stack spec that is built on them."""

import dataclasses
import importlib
import sys

import pytest
import torch
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer.custom_layers import batch_invariant_kernels
from megatron.core.transformer.spec_utils import import_module

from megatron_gdp.models import preset
from megatron_gdp.ops import linear, rms_norm
from megatron_gdp.specs import gdp_stack_spec
from megatron_gdp.training.ranks import join_job
from megatron_gdp.transformer_engine import batch_invariant_gemms

SPEC = ("megatron_gdp.transformer_engine.specs", "te_stack_spec")
TINY = preset("tiny")
PATTERN = "M*-"


@pytest.fixture(scope="module")
def groups():
    with join_job() as groups:
        yield groups


def config(settings=TINY, **overrides):
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    settings = dataclasses.replace(settings, hybrid_layer_pattern=PATTERN)
    return settings.transformer_config(use_cpu_initialization=not torch.cuda.is_available(), **overrides)


def model(groups, spec, settings=TINY, **overrides):
    torch.manual_seed(0)
    return HybridModel(config(settings, **overrides), spec, 256, 64, PATTERN, pg_collection=groups)


def by_name(model, value):
    return {name: value(parameter) for name, parameter in model.decoder.named_parameters()}


def train(decoder, x, dy):
    x = x.detach().requires_grad_()
    y = decoder(x, None)
    y.backward(dy)
    return y.detach(), x.grad


@pytest.fixture
def batch(device):
    return torch.randn(2, 9, 2, TINY.hidden_size, device=device).bfloat16()


def test_megatrons_wrappers_have_the_bits_of_our_ops(te, groups, batch, assert_same):
    from megatron.core.extensions import transformer_engine as wrappers

    settings, (x, dy), size = config(layernorm_zero_centered_gamma=True), batch, TINY.hidden_size
    options = {"config": settings, "init_method": settings.init_method, "bias": True, "is_expert": False}
    options |= {"skip_bias_add": False, "tp_group": groups.tp}
    first = wrappers.TELayerNormColumnParallelLinear(size, size, gather_output=False, **options)
    second = wrappers.TEColumnParallelLinear(size, size, gather_output=False, **options)
    last = wrappers.TERowParallelLinear(size, size, input_is_parallel=True, **options)
    norm = wrappers.TENorm(settings, size, settings.layernorm_epsilon)
    leaves = [x.requires_grad_(), *torch.nn.ModuleList([first, second, last, norm]).parameters()]
    for leaf in leaves:
        leaf.detach().normal_(std=0.2)
    with batch_invariant_gemms() as calls:
        y = norm(last(second(first(x)[0])[0])[0])
    ours = rms_norm(x, first.layer_norm_weight, first.eps, zero_centered=True)
    for layer in (first, second):
        ours = linear(ours, layer.weight, layer.bias)
    ours = linear(ours, last.weight) + last.bias  # a row-parallel layer adds it after the ranks' sum
    ours = rms_norm(ours, norm.weight, norm.eps, zero_centered=True)
    assert_same([y, torch.autograd.grad(y, leaves, dy)], [ours, torch.autograd.grad(ours, leaves, dy)])
    assert (calls.gemms, calls.norm, calls.norm_gradient) == (9, 2, 2)


@pytest.mark.parametrize("name, zero_centered", [("tiny", False), ("tiny", True), ("tiny-mhc", False)])
def test_the_spec_has_the_weights_and_the_bits_of_gdp_stack_spec(te, groups, batch, name, zero_centered, assert_same):
    options = {"settings": preset(name), "layernorm_zero_centered_gamma": zero_centered}
    theirs, ours = (model(groups, spec, **options) for spec in (import_module(SPEC), gdp_stack_spec))
    assert sum(isinstance(module, te.Linear | te.LayerNormLinear) for module in theirs.modules()) == 6
    assert_same(train(theirs.decoder, *batch), train(ours.decoder, *batch))
    found, expected = (by_name(each, lambda weight: (weight, weight.grad)) for each in (theirs, ours))
    assert_same(found, expected)
    assert all(gradient.any() for _, gradient in found.values())
    with batch_invariant_gemms() as calls:
        train(theirs.decoder, *batch)
    assert calls.gemms == 18


def test_the_spec_accumulates_into_main_grad_as_gdp_stack_spec_does(te, groups, batch, assert_same):
    def main_grads(spec):
        built, options = model(groups, spec), DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        wrapped = DistributedDataParallel(built.config, options, built, pg_collection=groups)
        wrapped.zero_grad_buffer()
        for _ in range(2):
            train(built.decoder, *batch)
        return by_name(built, lambda weight: weight.main_grad)

    found = main_grads(import_module(SPEC))
    assert_same(found, main_grads(gdp_stack_spec))
    assert all(each.any() for each in found.values())


@pytest.mark.parametrize("order", [1, -1])
def test_checkpoints_pass_between_the_two_specs(te, groups, batch, tmp_path, monkeypatch, order, assert_same):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    source, target = [model(groups, spec).decoder for spec in (import_module(SPEC), gdp_stack_spec)][::order]
    for parameter in source.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
    dist_checkpointing.save(source.sharded_state_dict(), tmp_path)
    target.load_state_dict(dist_checkpointing.load(target.sharded_state_dict(), tmp_path))
    assert_same(target(batch[0], None), source(batch[0], None))


def test_our_model_loads_the_state_dict_of_the_spec(te, groups, batch, assert_same):
    theirs, ours = model(groups, import_module(SPEC)), model(groups, gdp_stack_spec)
    shifted = {name: value + 0.05 for name, value in ours.decoder.state_dict().items()}
    theirs.decoder.load_state_dict(shifted, assign=True)
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours.decoder.state_dict(), shifted)
    assert_same(theirs.decoder(batch[0], None), ours.decoder(batch[0], None))


def test_the_spec_refuses_by_name(te, groups):
    settings = config()
    settings.tp_comm_overlap, settings.fp8 = True, "hybrid"
    with pytest.raises(ValueError, match="te_stack_spec does not support fp8='hybrid'.*tp_comm_overlap=True"):
        HybridModel(settings, import_module(SPEC), 256, 64, PATTERN, pg_collection=groups)


def test_the_spec_without_transformer_engine_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", None)
    monkeypatch.delitem(sys.modules, SPEC[0], raising=False)
    with pytest.raises(ImportError, match=r"megatron-gdp\[te\]"):
        importlib.import_module(SPEC[0])


def test_megatrons_own_replacement_of_the_gemm_is_refused(te):
    batch_invariant_kernels._te_patch_for_batch_invariant()
    try:
        with pytest.raises(ValueError, match="batch_invariant_mode off"), batch_invariant_gemms():
            pass
    finally:
        batch_invariant_kernels._te_unpatch_for_batch_invariant()


def test_megatrons_recomputation_after_leaving_is_ours(te, groups, batch, monkeypatch, assert_same):
    for name in ("_get_all_rng_states", "_set_all_rng_states"):  # they need CUDA, and nothing here is random
        monkeypatch.setattr(tensor_parallel.random, name, lambda *_: ())
    x, dy = batch
    layer = te.Linear(TINY.hidden_size, TINY.hidden_size, params_dtype=x.dtype, device=x.device)
    with batch_invariant_gemms() as calls:
        y = tensor_parallel.checkpoint(layer, False, x.requires_grad_())
    y.backward(dy)
    assert_same(x.grad, linear(dy, layer.weight.detach().T))
    assert calls.forward == 2
