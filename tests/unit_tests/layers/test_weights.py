import pytest
import torch

from megatron_gdp.models import build_model, preset


@pytest.fixture(scope="module")
def model():
    return build_model(preset("tiny"))


@pytest.mark.parametrize("name", ["0.norm", "0.mixer.in_proj", "1.pre_mlp_layernorm", "1.mlp.linear_fc1"])
@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
def test_a_module_with_a_hook_is_called_although_its_work_could_be_fused(model, device, name, register):
    tokens, calls = torch.arange(5, device=device)[None], []
    with torch.no_grad():
        fused = model(tokens)
        with getattr(model.decoder.layers.get_submodule(name), register)(lambda *_: calls.append(name)):
            assert torch.equal(model(tokens), fused)
    assert calls == [name]
    assert torch.equal(model(tokens), fused)
