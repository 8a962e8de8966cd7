"""Each launcher beside its reference."""

from torch import Tensor

from ..arithmetic.backend import Twins
from ..segments import plan_spans
from . import backward_reference, reference, rotate_reference
from .backward import backward as backward_kernels
from .layout import SPAN_TOKENS
from .prefill import prefill as prefill_kernel
from .rotate import rotate as rotate_kernel
from .rotate import rotate_backward as rotate_backward_kernel
from .step import step as step_kernels

rotate = Twins(rotate_kernel, rotate_reference.rotate)
prefill = Twins(prefill_kernel, reference.prefill)
step = Twins(step_kernels, reference.step)
backward = Twins(backward_kernels, backward_reference.backward)
rotate_backward = Twins(rotate_backward_kernel, rotate_reference.rotate_backward)


def plan(segments: Tensor, rows: int, max_step: int) -> Tensor:
    """Attention has no chunks: a segment is a step or a prefill as a whole."""
    return plan_spans(segments, rows, SPAN_TOKENS, max_step, 1)
