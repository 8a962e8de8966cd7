"""`determinism diff` names the layer and the op at which two paths part."""

import dataclasses
import sys

import pytest
import torch
from torch import nn

from megatron_gdp.cli import main
from megatron_gdp.determinism.diff import Call, Comparison, first_difference
from megatron_gdp.determinism.paths import compare_paths
from megatron_gdp.models import ByteTokenizer, build_model, preset, save_checkpoint
from megatron_gdp.ops import linear

TOKENS = list(range(40, 110))
OWN_MODULE = """
import torch
from megatron_gdp.determinism.diff import Comparison

def centred():
    module = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Softmax(0))
    return Comparison.alone_and_batched(module, torch.randn(3, 4))
"""


@pytest.fixture
def model():
    return build_model(preset("tiny"))


@pytest.mark.parametrize("path", ["batched", "prefill", "chunked", "verify", "decode"])
def test_every_path_gives_the_bits_of_training(model, path):
    finding = first_difference(compare_paths(model, TOKENS, "training", path))
    assert finding.layer is None and finding.skipped == 0 and finding.compared > 4 * len(model.decoder.layers)


def test_a_product_that_is_split_for_few_rows(model):
    layer = model.decoder.layers[3].mlp.linear_fc1

    def forward(x):
        cut = 64 if len(x) == 1 else 128
        return linear(x[..., :cut], layer.weight[:, :cut], residual=linear(x[..., cut:], layer.weight[:, cut:]))

    layer.forward = forward
    finding = first_difference(compare_paths(model, TOKENS, "training", "decode"))
    assert (finding.layer, finding.op) == ("decoder.layers.3.mlp.linear_fc1", "megatron_gdp.ops.linear")
    assert "training" in finding.difference and "decode" in finding.difference


def test_a_layer_switched_to_torch_matmul(model, device):
    """The summed axis is repeated until the library treats one row and many differently."""
    layer = model.decoder.layers[3].mlp.linear_fc2
    weight = torch.randn(8192, 128, device=device) / 1000
    layer.forward = lambda x, residual: torch.matmul(x.float().repeat(1, 1, 32), weight).mul(1e3).sin().to(x.dtype)
    finding = first_difference(compare_paths(model, TOKENS, "batched", "decode"))
    assert (finding.layer, finding.op) == ("decoder.layers.3.mlp.linear_fc2", "torch.matmul")


@pytest.mark.gpu
def test_plain_torch_matmul_at_the_widths_of_800m():
    model = build_model(dataclasses.replace(preset("800m"), hybrid_layer_pattern="---", vocab_size=256))
    layer = model.decoder.layers[1].mlp.linear_fc2
    layer.forward = lambda x, residual: torch.matmul(x, layer.weight.T) + residual
    finding = first_difference(compare_paths(model, TOKENS, "batched", "decode"))
    assert (finding.layer, finding.op) == ("decoder.layers.1.mlp.linear_fc2", "torch.matmul"), finding


class Block(nn.Module):
    def __init__(self, leak):
        super().__init__()
        self.before, self.after, self.leak = nn.ReLU(inplace=True), nn.ReLU(), leak

    def forward(self, x):
        leaked = x * 2 - (x.amax(0) if self.leak else 1)
        return self.after(self.before(x + 1) + leaked.abs())


def test_an_op_between_layers_is_blamed_on_the_layer_that_holds_it(device):
    module, x = nn.Sequential(Block(False), Block(True), Block(True)), torch.randn(5, 7, device=device)
    finding = first_difference(Comparison.alone_and_batched(module, x))
    assert (finding.layer, finding.op) == ("1", "torch.sub")
    assert first_difference(Comparison.alone_and_batched(module[:1], x)).layer is None


def test_rows_are_picked_along_the_axis_and_nothing_is_left_behind(device):
    module, x = nn.Sequential(Block(True)), torch.randn(5, 7, device=device)
    part, profiler = [Call((x[:, 2:4],))], sys.getprofile()
    assert first_difference(Comparison(module, part, [Call((x,), slice(2, 4))], axis=1)).layer is None
    assert first_difference(Comparison(module, part, [Call((x,), slice(3, 5))], axis=1)).layer == "0"
    with pytest.raises(ValueError, match="share no float output"):
        first_difference(Comparison(module, part, [Call((x,))], axis=1))
    with pytest.raises(ZeroDivisionError):
        first_difference(Comparison(module, part, part, function=lambda x: 1 / 0))
    assert sys.getprofile() is profiler and not any(layer._forward_hooks for layer in module.modules())


def test_the_command(model, user_manifest, tmp_path, capsys):
    save_checkpoint(model, ByteTokenizer(), checkpoint := tmp_path / "model")
    own = user_manifest(source=OWN_MODULE)
    for arguments, status, message in [
        ([checkpoint, "--prompt", "Hello"], 0, "layer outputs have the same bits"),
        ([checkpoint, "--token-ids", "1", "256"], 2, "expected at least one, from 0 to 255"),
        ([tmp_path / "absent"], 2, "does not exist"),
        ([f"{own}:centred"], 1, "in layer 1, op torch.softmax: 12 of 12 elements differ, first at [0, 0]: alone 1.0"),
        ([f"{own}:absent"], 2, "expected a Comparison"),
    ]:
        assert main(["determinism", "diff", *map(str, arguments)]) == status
        assert message in "".join(capsys.readouterr())
