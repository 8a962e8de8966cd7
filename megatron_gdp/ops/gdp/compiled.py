"""What torch.compile sees: custom operators, which run the eager code and so keep its bits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch, Column

type OnTensors = Callable[..., list[Tensor]]


def opaque(outputs_like: OnTensors) -> Callable[[OnTensors], OnTensors]:
    """Make `function(tensors, *options)` one operator under torch.compile, and leave it as it is elsewhere.

    `outputs_like` takes the same arguments and allocates the results. The backward repeats the forward, since the
    shapes of what an eager call keeps depend on the device and on the data. Inside an operator autograd does not
    record torch's own ops, so `function` must hand its tensors straight to an autograd Function.
    """

    def decorate(function: OnTensors) -> OnTensors:
        def outputs(tensors: list[Tensor], *options: Any) -> list[Tensor]:
            return [x.contiguous() for x in function([x.detach() for x in tensors], *options)]

        def gradients(grads: list[Tensor], tensors: list[Tensor], *options: Any) -> list[Tensor]:
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
            with torch.enable_grad():
                results = function(leaves, *options)
            return [x.contiguous() for x in torch.autograd.grad(results, [x for x in leaves if x.requires_grad], grads)]

        def gradients_like(grads: list[Tensor], tensors: list[Tensor], *options: Any) -> list[Tensor]:
            return [x.new_empty(x.shape) for x in tensors if x.is_floating_point()]

        def keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            ctx.save_for_backward(*inputs[0])
            ctx.options = inputs[1:]

        def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
            tensors = list(ctx.saved_tensors)
            found = iter(backward(grads, tensors, *ctx.options))
            return [next(found) if x.is_floating_point() else None for x in tensors], *(None for _ in ctx.options)

        name, schema = f"megatron_gdp::{function.__name__}", torch.library.infer_schema(function, mutates_args=())
        define = functools.partial(torch.library.custom_op, mutates_args=())
        forward = define(name, schema=schema)(outputs)
        backward = define(f"{name}_backward", schema=schema.replace("(", "(Tensor[] grads, ", 1))(gradients)
        forward.register_fake(outputs_like)
        backward.register_fake(gradients_like)
        forward.register_autograd(differentiate, setup_context=keep)

        @functools.wraps(function)
        def call(*arguments: Any) -> list[Tensor]:
            return (forward if torch.compiler.is_compiling() else function)(*arguments)

        return call

    return decorate


@torch.library.custom_op("megatron_gdp::packed_segments", mutates_args=())
def _packed_segments(cu_seqlens: Tensor, tokens: int, device: torch.device) -> Tensor:
    return Batch.packed(cu_seqlens, tokens, device).segments


@_packed_segments.register_fake
def _segments_like(cu_seqlens: Tensor, tokens: int, device: torch.device) -> Tensor:
    return cu_seqlens.new_empty(cu_seqlens.shape[0] - 1, len(Column), dtype=torch.int32, device=device)


def packed_batch(cu_seqlens: Tensor, tokens: int, device: torch.device) -> Batch:
    """`Batch.packed`, which reads the offsets to check them, without a graph break."""
    if torch.compiler.is_compiling():
        return Batch(_packed_segments(cu_seqlens, tokens, device))
    return Batch.packed(cu_seqlens, tokens, device)
