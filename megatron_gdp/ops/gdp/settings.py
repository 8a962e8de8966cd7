"""Launch settings of the gated delta product. None of them changes a bit."""

from typing import Any

from torch import Tensor

from ..arithmetic.launch import PROCESSORS, runs_gluon
from ..batch import MAX_STEP
from .layout import Geometry


def on_hopper(shape: Geometry, like: Tensor) -> bool:
    """Whether the schedules in hopper/ run instead of the portable ones."""
    return shape.key_dim in (64, 128) and shape.value_dim % 64 == 0 and runs_gluon(like)


def gradients_on_hopper(shape: Geometry, like: Tensor) -> bool:
    return on_hopper(shape, like) and shape.value_tiles == 1 and shape.block_query_tile <= 32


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


def warp_step(shape: Geometry, requests: int, paths: int) -> dict[str, Any]:
    """While the GPU has room, paths run side by side and several warps share a head, each mixing it for itself."""
    programs = requests * shape.heads * shape.value_tiles
    rounds = paths if programs <= 512 else 1
    return {"num_warps": 1, "CHANNELS": 16 if programs <= 256 else 32 if programs <= 512 else 64, "ROUNDS": rounds}


def group_scan(shape: Geometry, programs: int) -> dict[str, Any]:
    """Two programs share a multiprocessor once there are more of them than it has."""
    if programs <= PROCESSORS:
        return {"num_warps": 4, "STAGES": 6 if shape.query_tile == 16 else 4, "SLOTS": 4}
    return {"num_warps": 4, "STAGES": 4 if shape.query_tile == 16 else 3, "SLOTS": 2, "maxnreg": 128}
