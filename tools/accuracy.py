"""Print how far the recurrence's output and gradients lie from float64, beside flash-linear-attention's output."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import tyro
from benchmarks.definition import recurrence
from benchmarks.inputs import G, H, K, M, V, random, recurrence_inputs
from benchmarks.tuning import brief_tuning
from fla.ops.gated_delta_product import chunk_gated_delta_product
from performance_page import table
from torch import Tensor

from megatron_gdp.ops import gated_delta_product


def with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], out_grad: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, out_grad.to(out.dtype))]


def errors(inputs: Sequence[Tensor], max_beta: float) -> list[str]:
    out_grad, zeros = random(*inputs[3].shape, V), inputs[0].new_zeros(1, H, K, V, dtype=torch.float64)
    exact = with_gradients(lambda *x: recurrence(*x, zeros, M)[0], [x.double() for x in inputs], out_grad)
    ours = with_gradients(lambda *x: gated_delta_product(*x, M, max_beta=max_beta)[0], inputs, out_grad)
    with brief_tuning(1):
        peer = chunk_gated_delta_product(*(x.repeat_interleave(H // G, 2) for x in inputs[:2]), *inputs[2:], M)[0]
    return [f"{(a - b).norm() / b.norm():.1e}" for a, b in zip([peer, *ours], [exact[0], *exact], strict=True)]


def main(tokens: int = 512) -> None:
    """Relative errors in the 2-norm for one sequence of the 800m shape, in bf16. Needs a GPU and fla-core."""
    torch.manual_seed(0)
    q, k, v, g, beta = recurrence_inputs(1, tokens, G)
    alike = F.normalize(k.float() + 0.5 * k[:, :1], dim=-1).to(k.dtype)
    cases = {
        "random keys, `max_beta=1`": ((q, k, v, g, beta), 1.0),
        "random keys": ((q, k, v, g, beta), 2.0),
        "correlated keys, `max_beta=1`": ((q, alike, v, g, beta), 1.0),
        "correlated keys, β up to 2": ((q, alike, v, g, 2 * beta), 2.0),
    }
    header = ["inputs", "peer's o", "o", "dq", "dk", "dv", "dg", "dβ"]
    print(
        torch.cuda.get_device_name(), table(header, ([name, *errors(*case)] for name, case in cases.items())), sep="\n"
    )


if __name__ == "__main__":
    tyro.cli(main)
