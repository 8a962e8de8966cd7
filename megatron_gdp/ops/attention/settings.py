"""Launch settings by the width of a head's tile. None of them changes a bit."""

from typing import Any, NamedTuple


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

# A step spreads each sequence's splits over enough programs to reach STEP_PROGRAMS, and over no fewer than
# FEWEST_LANES, so that one long sequence among many short ones does not hold the step up.
STEP_PROGRAMS = 2048
FEWEST_LANES = 4
TREE_TILE = 2048  # rows times channels beyond which a tree takes twice the warps, so as not to spill


def choose(table: dict[int, Launch], head_tile: int) -> Launch:
    return table[max(head_tile, min(table))]
