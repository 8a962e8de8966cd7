"""The backward's kernels in order. backward_reference.py explains the method."""

from torch import Tensor

from . import settings
from .hopper.gradients import gradients
from .layout import Geometry, Saved, Stream
from .pair_gradients import pair_gradients
from .prepare import empty_marks, prepare
from .reverse_scan import reverse_scan
from .state_gradients import state_gradients


def backward(
    segments: Tensor,
    blocks: Tensor,
    stream: Stream,
    saved: Saved,
    out_grad: Tensor,
    final_grad: Tensor | None,
    shape: Geometry,
    scale: float,
    initial: bool,
) -> tuple[Stream, Tensor | None]:
    initial_grad = stream.g.new_empty(len(segments), shape.heads, shape.value_dim, shape.key_dim) if initial else None
    marks = empty_marks(blocks, shape)
    prepared = prepare(blocks, stream, shape, scale, marks=marks)
    saved_grads = reverse_scan(segments, blocks, stream, prepared, out_grad, final_grad, initial_grad, shape)
    del prepared  # its memory serves the gradients
    grads = Stream.empty(len(out_grad), shape, out_grad.dtype, out_grad.device)
    if len(out_grad) == 0:  # an empty tensor has no descriptor
        return grads, initial_grad
    if settings.gradients_on_hopper(shape, segments):
        gradients(blocks, stream, out_grad, marks, saved, saved_grads, grads, shape, scale)
    else:
        pairs = pair_gradients(
            blocks, stream, out_grad, marks, saved.residuals, saved_grads.residuals, grads, shape, scale
        )
        state_gradients(blocks, stream, out_grad, marks, saved, saved_grads, pairs, grads, shape)
    return grads, initial_grad
