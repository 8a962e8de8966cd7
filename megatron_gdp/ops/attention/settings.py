"""Launch settings by the width of a head's tile. None of them changes a bit."""

from collections.abc import Container
from typing import Any, NamedTuple

from torch import Tensor

from ..arithmetic.launch import runs_gluon


class Launch(NamedTuple):
    rows: int  # that a program owns
    warps: int
    stages: int
    registers: int | None = None
    others: int = 64  # rows that the backward streams past them at a time

    def options(self, paged: bool = False) -> dict[str, Any]:
        # Triton spends half of a loop's stages on looking up the pages.
        stages = 2 * self.stages - 1 if paged else self.stages
        return {"num_warps": self.warps, "num_stages": stages, "maxnreg": self.registers}


PREFILL = {64: Launch(64, 4, 3, 168), 128: Launch(128, 8, 3), 256: Launch(128, 8, 2)}
STEP = {64: Launch(16, 2, 3), 128: Launch(16, 2, 3), 256: Launch(16, 4, 3)}
QUERY_GRADIENTS = {64: Launch(64, 4, 3), 128: Launch(64, 4, 2), 256: Launch(128, 8, 2, others=32)}
KEY_GRADIENTS = {64: Launch(64, 4, 3, 168, 32), 128: Launch(64, 4, 2, others=32), 256: Launch(32, 4, 2, others=32)}

# The schedules in hopper/, by head_dim. A prefill program has so many registers. A step takes so many pages at a time:
# with at most FEW_GROUPS key groups in the batch, where the latency counts, and with more, where programs overlap.
GROUP_PREFILL = {64: 128, 128: 255}
GROUP_STEP = {64: (4, 2), 128: (4, 2), 256: (2, 1)}
GROUP_STEP_ROWS = 16
FEW_GROUPS = 32

# A step spreads each sequence's splits over enough programs to reach STEP_PROGRAMS, and over no fewer than
# FEWEST_LANES, so that one long sequence among many short ones does not hold the step up.
STEP_PROGRAMS = 2048
FEWEST_LANES = 4
MERGE_TILE = 256  # rows times channels that a program merges, with a thread for each
MERGE_REGISTERS = 128  # offered so that the assembler keeps all of a trip's loads in flight
TREE_TILE = 2048  # rows times channels beyond which a tree takes twice the warps, so as not to spill


def choose(table: dict[int, Launch], head_tile: int) -> Launch:
    return table[max(head_tile, min(table))]


def on_hopper(table: Container[int], head_dim: int, like: Tensor) -> bool:
    """Whether a schedule in hopper/ runs instead of the portable one."""
    return head_dim in table and runs_gluon(like)
