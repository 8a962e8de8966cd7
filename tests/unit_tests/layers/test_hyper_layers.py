import dataclasses

import pytest
import torch
from megatron.core.transformer.hyper_connection import HyperConnectionModule, learned_output_contract
from megatron.core.transformer.module import Float16Module

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.layers import PassContext
from megatron_gdp.layers.hyper import HyperConnection
from megatron_gdp.models import ByteTokenizer, build_model, load_checkpoint, preset, save_checkpoint
from megatron_gdp.ops import Batch
from megatron_gdp.ops.hyper import expand_streams
from megatron_gdp.training.command import main

# Gates that depend strongly on the token, so that a wrong one shows.
SETTINGS = dataclasses.replace(preset("tiny-mhc"), init_method_std=0.1, mhc_init_gating_factor=0.7)
ROWS = 21


@pytest.fixture(scope="module")
def model():
    model = build_model(SETTINGS)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("alpha", "hyper_connection.bias", "hc_head_base", "hc_head_scale")):
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


@pytest.fixture
def context(device):
    return PassContext(Batch.uniform(1, ROWS, device))


def rows(device, *middle):
    return torch.randn(ROWS, *middle, SETTINGS.hidden_size, device=device).bfloat16()


def error(got, wanted):
    return (got.float() - wanted.float()).norm() / wanted.float().norm()


@pytest.mark.parametrize("index", [0, 1, 4], ids=["GDP", "MLP", "attention"])
def test_a_layer_agrees_with_megatrons_hyper_connection(model, context, device, index):
    layer, streams, upstream = model.decoder.layers[index], rows(device, 4).requires_grad_(), rows(device, 4)
    inner, theirs = layer.inner_layer, HyperConnectionModule(model.config, 1).to(device)
    theirs.load_state_dict(layer.hyper_connection.state_dict())
    names = ["mapping_proj.weight", "bias", "alpha_pre", "alpha_post", "alpha_res"]

    def results(output, module):
        gradients = torch.autograd.grad(output, [streams, *map(module.get_parameter, names)], upstream)
        return output, *gradients[:2], torch.cat(gradients[2:])

    with torch.compiler.set_stance("force_eager"):
        collapsed, matrix, post, residual = theirs(streams.view(ROWS, 1, -1), return_residual=True)
        update = inner.branch(inner.input_norm(collapsed), context)
        output = theirs.fused_h_res_h_post_bda(matrix, residual, post, (update, None), 0.0, True, False)
        wanted = results(output.view(streams.shape), theirs)
    got = results(layer(streams, context), layer.hyper_connection)
    assert error(got[0], wanted[0]) < 2**-9  # one rounding to bf16
    assert max(error(*pair) for pair in zip(got, wanted, strict=True)) < 0.02


def test_the_head_agrees_with_megatrons(model, device):
    stack, streams = model.decoder, rows(device, 4)
    with torch.compiler.set_stance("force_eager"):
        parameters = stack.hc_head_fn, stack.hc_head_base, stack.hc_head_scale
        wanted = learned_output_contract(streams.flatten(1), *parameters, 4, SETTINGS.layernorm_epsilon)
    assert error(stack.hc_head(streams), wanted) < 1e-3


def test_features_are_those_of_the_layers_in_turn_and_leave_the_input_alone(model, context, device):
    stack, embedded = model.decoder, rows(device)
    before, after = embedded.clone(), [expand_streams(embedded, 4)]
    for layer in stack.layers:
        after.append(layer(after[-1], context))
    with torch.no_grad():
        hidden, auxiliary, streams = stack.features(embedded, context, (4, 0), streams=True)
    assert torch.equal(embedded, before) and torch.equal(streams, after[-1])
    assert torch.equal(hidden, stack.final_norm(stack.hc_head(streams)))
    assert torch.equal(auxiliary, torch.cat([after[5].double().mean(1), after[1].double().mean(1)], 1).bfloat16())
    assert stack.features(embedded, context)[1:] == (None, None)


def test_inference_keeps_one_buffer_of_streams(model, context, device):
    seen = []
    hooks = [layer.register_forward_hook(lambda _, __, out: seen.append(out)) for layer in model.decoder.layers]
    with torch.no_grad():
        model.decoder.features(rows(device), context)
    for hook in hooks:
        hook.remove()
    assert len(seen) == 6 and len({streams.data_ptr() for streams in seen}) == 1


def test_features_of_a_plain_stack(context, device):
    stack, embedded = build_model(preset("tiny")).decoder, rows(device)
    hidden, auxiliary, _ = stack.features(embedded, context, (5, 0))
    last, first = auxiliary.chunk(2, 1)
    assert torch.equal(first, stack.layers[0](embedded[:, None], context)[:, 0])
    assert torch.equal(hidden, stack.final_norm(last))
    with pytest.raises(ValueError, match=r"taps is \(6,\); expected layer indices from 0 to 5"):
        stack.features(embedded, context, (6,))
    with pytest.raises(ValueError, match="enable_mhc_connections"):
        stack.features(embedded, context, streams=True)


def test_two_streams_and_no_learned_head(context, device):
    stack = build_model(
        dataclasses.replace(SETTINGS, mhc_num_residual_streams=2, mhc_learned_output_contract=False)
    ).decoder
    hidden, _, streams = stack.features(rows(device), context, streams=True)
    assert torch.equal(hidden, stack.final_norm(streams.double().mean(1).bfloat16()))
    assert streams.shape[1] == 2 and not any("hc_head" in name for name in stack.state_dict())


def test_parameters_stay_fp32_and_keep_megatrons_keys(model, tmp_path):
    save_checkpoint(model, ByteTokenizer(), tmp_path / "saved")
    loaded = load_checkpoint(tmp_path / "saved")[0]
    found = dict(Float16Module(loaded.config, loaded).module.named_parameters())
    own = ["mapping_proj.weight", "bias", "alpha_pre", "alpha_post", "alpha_res"]
    names = [f"decoder.layers.3.hyper_connection.{name}" for name in own]
    names += [f"decoder.hc_head_{name}" for name in ("fn", "base", "scale")]
    assert all(found[name].dtype == torch.float32 for name in names)
    assert all(torch.equal(found[name], parameter) for name, parameter in model.named_parameters())
    keys = torch.distributed.checkpoint.FileSystemReader(tmp_path / "saved").read_metadata().state_dict_metadata
    assert {*names, "decoder.layers.3.inner_layer.mlp.linear_fc1.layer_norm_weight"} <= set(keys)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mhc_num_residual_streams", 3),
        ("mhc_norm_eps_inside_sqrt", False),
        ("mhc_keep_mappings_in_fp32", False),
        ("use_fused_mhc", True),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value):
    config = SETTINGS.transformer_config()
    setattr(config, name, value)
    with pytest.raises(ValueError, match=f"{name}={value}"):
        HyperConnection(config)


def test_prefill_decode_drafts_and_training_forward_have_the_same_bits(model):
    prompts = [list(b"abcabcabcabcab"), list(range(1, 70)), [7]]
    params = [SamplingParams(max_tokens=10, temperature=heat, seed=1, ignore_eos=True) for heat in (0.0, 0.8, 0.0)]
    plain = LLM(model, max_requests=1, max_context=128, cuda_graphs=False, prefix_caching=False)
    busy = LLM(model, drafter="ngram", max_requests=4, max_context=128, max_tokens_per_step=32)
    wanted = plain.generate(prompts, params)
    assert busy.generate(prompts, params) == wanted and busy.stats.drafted_tokens > 0
    scores = plain.score([done.prompt_token_ids + done.token_ids for done in wanted])
    assert [score[-10:].tolist() for score in scores] == [done.logprobs for done in wanted]


def test_training_moves_every_parameter_and_repeats(tmp_path):
    (tmp_path / "text.txt").write_text("the streams are mixed anew. " * 400)
    flags = ["--preset=tiny-mhc", "--steps=4", "--seq-length=32", "--micro-batch-size=2", "--eval-iters=1"]
    for name in "ab":
        assert not main([*flags, "--data", str(tmp_path / "text.txt"), "--out", str(tmp_path / name)])
    first, second = (dict(load_checkpoint(tmp_path / name)[0].named_parameters()) for name in "ab")
    assert all(torch.equal(first[name], second[name]) for name in first)
    layer = "decoder.layers.3.hyper_connection."
    assert first[f"{layer}bias"].all() and first["decoder.hc_head_base"].all()
    assert all(first[f"{layer}alpha_{name}"] != 0.01 for name in ("pre", "post", "res"))
