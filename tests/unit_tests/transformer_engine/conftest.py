import importlib
import sys

import pytest
import torch

from megatron_gdp.determinism.compare import differences, named_tensors


@pytest.fixture
def te(device, monkeypatch):
    """The real transformer_engine.pytorch. Without a GPU its layers run on CPU tensors, once the kernels are ours."""
    reason = "needs Transformer Engine: pip install --no-build-isolation '.[te]'"
    module = pytest.importorskip("transformer_engine.pytorch", reason=reason, exc_type=ImportError)
    importlib.import_module("megatron.core.extensions.transformer_engine")  # while CUDA is still seen as it is
    if device.type == "cpu":

        def dummy_wgrad(shape, dtype, **options):
            return torch.zeros(shape, dtype=dtype)

        monkeypatch.setattr(module.cpp_extensions.gemm, "get_cublas_workspace", lambda *_: torch.empty(0))
        monkeypatch.setattr(module.quantization, "get_device_compute_capability", lambda: (9, 0))
        monkeypatch.setattr(module.utils, "_empty_tensor", torch.Tensor)
        for layer in (module.module.linear, module.module.layernorm_linear, module.module.layernorm_mlp):
            monkeypatch.setattr(layer, "get_dummy_wgrad", dummy_wgrad)
        for owner in (module.distributed, module.module.layernorm_mlp):
            for name in ("_get_cuda_rng_state", "_set_cuda_rng_state"):
                monkeypatch.setattr(owner, name, lambda *_, **__: None)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        # Only Transformer Engine may take the CPU for a GPU: our ops would launch kernels.
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: _asked_by_te()), raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", _asked_by_te)
    with torch.compiler.set_stance("force_eager"):  # for the native fused GELU
        yield module


def _asked_by_te():
    frame = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("transformer_engine.")


@pytest.fixture
def random(device):
    return lambda *shape: torch.randn(shape, device=device).bfloat16()


@pytest.fixture
def assert_same():
    """The same bytes, in tensors or in nests of them."""

    def check(*sides):
        got, expected = (dict(named_tensors(side, "")) for side in sides)
        assert expected and differences(got, expected, ("result", "expectation")) == []
        assert not any(tensor.isnan().any() for tensor in got.values())

    return check


@pytest.fixture
def assert_rounded():
    """Whether `got` is `exact` to within this many bf16 roundings of its largest value."""

    def check(got, exact, roundings=1.0):
        assert got.shape == exact.shape
        assert (got.double() - exact.double()).abs().max() <= roundings * 2**-8 * exact.abs().max()

    return check
