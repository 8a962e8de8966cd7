"""Each launcher beside its reference."""

from torch import Tensor

from ..arithmetic.backend import Twins
from ..segments import plan_spans
from . import backward_reference, reference, scan
from .backward import backward as backward_kernels
from .layout import Geometry
from .step import step as step_kernel

forward = Twins(scan.forward, reference.forward)
backward = Twins(backward_kernels, backward_reference.backward)
prefill = Twins(scan.prefill, reference.prefill)
step = Twins(step_kernel, reference.step)


def plan_blocks(segments: Tensor, rows: int, max_step: int, shape: Geometry) -> Tensor:
    return plan_spans(segments, rows, shape.block_tokens, max_step, shape.chunk_tokens)
