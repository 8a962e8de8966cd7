"""Where a rank's optimizer tensors lie in the whole model's, so that a run can resume on other ranks.

Every weight is sharded by rows, so a shard is one range of the flattened whole.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..models import GDPModel
from ..models.shards import shards


class Piece(NamedTuple):
    key: str  # of the whole tensor, as in a checkpoint
    start: int
    stop: int
    name: str  # of the parameter on the rank that holds it
    shift: int  # from a place in the whole to that in the rank's tensor


def pieces(model: GDPModel, held: Mapping[str, range]) -> Iterator[Piece]:
    """`held` has the range of each flattened parameter that this rank's optimizer covers."""
    for name, shard in shards(model):
        if name in held:
            first = shard.data.storage_offset() - model.get_parameter(name).storage_offset()
            whole = shard.global_offset[0] * math.prod(shard.global_shape[1:])
            start, stop = max(first, held[name].start), min(first + shard.data.numel(), held[name].stop)
            if start < stop:
                yield Piece(
                    shard.key, whole + start - first, whole + stop - first, name, first - whole - held[name].start
                )


def overlap(target: Piece, source: Piece) -> tuple[slice, slice] | None:
    """What two pieces of one tensor have in common, as a range of each one's flattened tensor."""
    start, stop = max(target.start, source.start), min(target.stop, source.stop)
    if start >= stop:
        return None
    return slice(start + target.shift, stop + target.shift), slice(start + source.shift, stop + source.shift)
