"""Launch settings of the gated delta product. None of them changes a bit."""

from typing import Any

from ..batch import MAX_STEP
from .layout import Geometry


def prepare(shape: Geometry) -> dict[str, Any]:
    return {"num_warps": 1}


def scan(shape: Geometry) -> dict[str, Any]:
    return {"num_warps": 4, "STAGES": 4 if shape.key_tile <= 128 else 2}


def pair_gradients(shape: Geometry) -> dict[str, Any]:
    return {"num_warps": 4, "STAGES": {1: 3, 2: 2}.get(shape.value_tiles, 1)}


def state_gradients(shape: Geometry) -> dict[str, Any]:
    return {"num_warps": 4, "STAGES": 3} if shape.key_tile <= 128 else {"num_warps": 8, "STAGES": 1}


def mix_step(shape: Geometry, requests: int) -> dict[str, Any]:
    """A program shares k.k among a group's heads once there are programs enough to fill the GPU."""
    return {"num_warps": 1, "HEADS": shape.group_heads if requests * shape.groups >= 1024 else 1}


def step(shape: Geometry, requests: int) -> dict[str, Any]:
    """A second round costs an idle program for each busy one, and pays only while there are a few waves of them."""
    rounds = 2 if 256 < requests * shape.heads * shape.value_tiles <= 2048 else 1
    return {"num_warps": 4, "maxnreg": 168 if shape.key_tile <= 128 else None, "ROUNDS": rounds}


def tree_step(shape: Geometry, requests: int) -> dict[str, Any]:
    """Paths run side by side while the GPU has room for them, and else in turn, which leaves no program idle."""
    return {"num_warps": 4, "ROUNDS": MAX_STEP - 1 if requests * shape.heads * shape.value_tiles <= 512 else 1}
