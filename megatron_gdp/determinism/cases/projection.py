"""Cases for the projection of a few rows."""

from functools import partial
from typing import Any

import torch

from ...ops.hyper import InputNorm
from ...ops.projection import op, project
from ...ops.projection.kernel import projection_kernel
from ...ops.projection.reference import project_reference
from ...ops.projection.tiles import TILES, Release
from ..entry import Batching, Case, Entry
from ..forcing import choices
from .gemm import BF16, FP16, varied

_TILES = [tile._replace(release=Release.AT_START) for line in TILES for tile in line if tile]


def _arguments(
    rows: int, columns: int, depth: int, parts: str, dtype: torch.dtype, device: torch.device
) -> tuple[Any, ...]:
    x, weight = varied(rows, depth, dtype, device), varied(columns, depth, dtype, device) / 64
    norm = InputNorm(varied(1, depth, dtype, device)[0], 1e-5, "centred" in parts) if "norm" in parts else None
    return x, weight, norm, "gate" in parts, varied(rows, columns, dtype, device) if "residual" in parts else None


def _case(name: str, rows: int, columns: int, depth: int, parts: str, dtype: torch.dtype = BF16) -> Case:
    return Case(
        name,
        partial(_arguments, rows, columns, depth, parts, dtype),
        gpu_only=columns * depth > 1 << 17,
        sanitize=columns < 256,
    )


ENTRIES = [
    Entry(
        "projection",
        [projection_kernel],
        torch.no_grad()(project),
        project_reference,
        [
            _case("one slab", 2, 24, 64, "norm"),
            _case("part tiles", 37, 200, 2368, "residual", FP16),
            _case("part gates", 7, 176, 576, "centred norm, gate", FP16),
            _case("widest norm", 8, 2056, 1024, "norm"),
            _case("decode in_proj", 1, 12416, 1024, "norm"),
            _case("decode fc1", 4, 8192, 1024, "norm, gate"),
            _case("decode fc2", 1, 1024, 4096, "residual"),
            _case("batch fc1", 32, 8192, 1024, "norm, gate"),
            _case("verify fc1", 125, 8192, 1024, "gate"),
        ],
        settings=choices(op, "tile_for", _TILES, ["part tiles"]),
        batch=Batching(["arguments[0]", "arguments[4]", "result"]),
    )
]
