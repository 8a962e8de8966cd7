"""Tensor, sequence and context parallelism in which no forward sum crosses ranks, so that no bit depends on a size.

Every projection is sharded by output channel, and a rank runs the whole length of the sequences for its heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_pg_size
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..ops.batch import Batch, Column
from .weights import Initializer, Linear, new_parameter


def share(name: str, value: int, **sizes: int) -> int:
    """A rank's part of `value`."""
    parts = {key: size for key, size in sizes.items() if size > 1}
    left = value
    for size in parts.values():
        if left % size:
            wanted = " times ".join(f"{key}={size}" for key, size in parts.items())
            raise ValueError(f"{name} is {value}; expected a multiple of {wanted}")
        left //= size
    return left


class InputProjection(Linear):
    """Gives this rank's channels, for the tokens of all the tensor-parallel ranks."""

    def __init__(self, weight: nn.Parameter, tp_group: ProcessGroup, sequence_parallel: bool) -> None:
        super().__init__(weight, tp_group)
        self.sequence_parallel = sequence_parallel

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.sequence_parallel:
            return super().forward(mappings.gather_from_sequence_parallel_region(x, group=self.tp_group))
        return super().forward(mappings.copy_to_tensor_model_parallel_region(x, self.tp_group))


class OutputProjection(Linear):
    """Takes this rank's channels. Megatron's sums partial products; this gathers, so each sum is one rank's."""

    def __init__(self, weight: nn.Parameter, tp_group: ProcessGroup, sequence_parallel: bool) -> None:
        super().__init__(weight, tp_group)
        # From the residual's layout to a rank's channels of all tokens, and back.
        self.to_channels, self.from_channels = (
            (mappings.all_to_all_sp2hp, mappings.all_to_all_hp2sp)
            if sequence_parallel
            else (mappings.scatter_to_tensor_model_parallel_region, mappings.gather_from_tensor_model_parallel_region)
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        whole = mappings.all_gather_last_dim_from_tensor_parallel_region(x.flatten(0, -2), self.tp_group)
        if residual is not None:
            residual = self.to_channels(residual.flatten(0, -2), self.tp_group)
        rows = self.from_channels(super().forward(whole, residual), self.tp_group)
        return rows.unflatten(0, (-1, *x.shape[1:-1]))


@dataclass(frozen=True)
class Exchange:
    """Between a context-parallel rank's tokens with all heads, and all tokens, in order, with its own heads."""

    cp: ProcessGroup | None  # None for one rank
    order: Tensor | None  # where each packed row is among the ranks' rows; None if that is in its own place

    def own(self, weight: Tensor | None, blocks: Sequence[int] | None = None) -> Tensor | None:
        """This rank's heads of a weight, whose rows are in `blocks` that each cover all heads."""
        if self.cp is None or weight is None:
            return weight
        parts = weight.split(list(blocks or [len(weight)]))
        return torch.cat([part.chunk(self.cp.size())[self.cp.rank()] for part in parts])

    def to_heads(self, rows: Tensor, blocks: Sequence[int] | None = None) -> Tensor:
        if self.cp is not None:
            parts = rows.split(list(blocks or [rows.shape[1]]), 1)
            by_rank = torch.cat([part.unflatten(1, (self.cp.size(), -1)).transpose(0, 1) for part in parts], 2)
            rows = mappings.all_to_all(self.cp, by_rank.flatten(0, 1))
        return rows if self.order is None else rows.index_select(0, self.order)

    def to_tokens(self, rows: Tensor) -> Tensor:
        if self.order is not None:
            rows = torch.empty_like(rows).index_copy_(0, self.order, rows)
        return rows if self.cp is None else mappings.all_to_all_hp2sp(rows, self.cp)


class Split:
    """How the ranks share a layer's channels and a pass's tokens."""

    def __init__(self, config: TransformerConfig, groups: ProcessGroupCollection) -> None:
        self.config, self.tp, self.cp = config, groups.tp, groups.cp
        self.tp_size, self.cp_size = get_pg_size(groups.tp), get_pg_size(groups.cp)
        self.token_parts = self.cp_size * (self.tp_size if config.sequence_parallel else 1)

    def share(self, name: str) -> int:
        """How many of the heads or groups that a configuration field counts this rank runs."""
        sizes = {"tensor_model_parallel_size": self.tp_size, "context_parallel_size": self.cp_size}
        return share(name, getattr(self.config, name), **sizes)

    def shard(self, whole: nn.Parameter) -> nn.Parameter:
        """Keep this rank's rows of a new parameter. They are all drawn alike, so any will do."""
        if self.tp_size > 1:
            whole.data = whole.data.chunk(self.tp_size)[self.tp.rank()].clone()
        return whole

    def input_projection(self, outputs: int, inputs: int) -> Linear:
        return self._projection(InputProjection, [outputs, inputs], self.config.init_method)

    def output_projection(self, outputs: int, inputs: int) -> Linear:
        share("hidden_size", outputs, tensor_model_parallel_size=self.tp_size)
        return self._projection(OutputProjection, [outputs, inputs], self.config.output_layer_init_method)

    def _projection(
        self, kind: type[InputProjection | OutputProjection], shape: list[int], initialize: Initializer
    ) -> Linear:
        weight = self.shard(new_parameter(self.config, shape, initialize, 0))
        return Linear(weight, self.tp) if self.tp_size == 1 else kind(weight, self.tp, self.config.sequence_parallel)

    def exchange(self, batch: Batch, sequences: int, length: int) -> Exchange:
        """For a pass in which every rank has [length, sequences] tokens of `batch`, one sequence after another."""
        cp = self.cp if self.cp_size > 1 else None
        zigzag = cp is not None and self.config.linear_cp_layout == "zigzag"
        if sequences == 1 and not zigzag:
            return Exchange(cp, None)
        whole = length * self.token_parts
        rows = torch.arange(sequences * whole, device=batch.segments.device)
        line, place = rows // whole, rows % whole
        if zigzag:
            place = self._zigzag(batch, rows, line * whole, whole)
        return Exchange(cp, (place // length * sequences + line) * length + place % length)

    def _zigzag(self, batch: Batch, rows: Tensor, line_starts: Tensor, whole: int) -> Tensor:
        """Megatron cuts each sequence into 2 * cp chunks, and gives rank r chunk r from each end."""
        ranks, starts, counts = self.cp_size, *(batch.segments[:, at].long() for at in (Column.START, Column.COUNT))
        if not (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
            for count in counts.unique().tolist():
                if count % (2 * ranks):
                    raise ValueError(
                        f"a sequence has {count} tokens; the zigzag layout of context_parallel_size={ranks} needs a "
                        f"multiple of {2 * ranks}. Pad it, or use linear_cp_layout='contiguous'"
                    )
        sequence = torch.searchsorted(starts + counts, rows, right=True)
        start, width = starts[sequence], counts[sequence] // (2 * ranks)
        chunk, within = (rows - start) // width, (rows - start) % width
        rank = torch.minimum(chunk, 2 * ranks - 1 - chunk)
        return rank * (whole // ranks) + (start - line_starts) // ranks + (chunk >= ranks) * width + within
