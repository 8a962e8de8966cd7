"""Launch settings of the gated delta product. None of them changes a bit."""

from .layout import Geometry


def prepare(shape: Geometry) -> dict[str, int]:
    return {"num_warps": 1}


def scan(shape: Geometry) -> dict[str, int]:
    return {"num_warps": 4, "STAGES": 4 if shape.key_tile <= 128 else 2}


def pair_gradients(shape: Geometry) -> dict[str, int]:
    return {"num_warps": 4, "STAGES": 2 if shape.value_tiles <= 2 else 1}


def state_gradients(shape: Geometry) -> dict[str, int]:
    return {"num_warps": 4, "STAGES": 2} if shape.key_tile <= 128 else {"num_warps": 8, "STAGES": 1}


def step(shape: Geometry, requests: int) -> dict[str, int]:
    return {"num_warps": 4, "SHARE": 64, "SLICE": 64, "STAGES": 1}
