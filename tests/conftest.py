import contextlib
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """The GPU and its kernels if there is one, else the CPU and the references."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def kernel_device(device):
    """A device on which ops run their kernels: the GPU, or the CPU under Triton's interpreter."""
    from megatron_gdp.ops.arithmetic.interpreter import interpreting

    with contextlib.nullcontext() if device.type == "cuda" else interpreting():
        yield device
