"""What a decode step should cost at each width, in microseconds, from the model's sizes. Only the ratios matter."""

from collections.abc import Iterable

from torch import Tensor, nn

from ..layers import Linear
from ..models import GDPModel
from .context import DynamicInferenceContext
from .drafters.learned import LearnedDrafter
from .pace import Cost, HostCost, widths

# Fitted to an H200's steps. They are constants, so that a workload takes the same steps on every run.
LAUNCH = 2.15
BYTES = 3e6  # read in a microsecond
PRODUCTS = 2e8  # multiplied and added in a microsecond
ROW = 0.003  # what a row adds to a launch, apart from products
LAUNCHES_PER_LINEAR = 2.5
WIDE_STEP, WIDE_STATE = 1.08, 2.8  # the step kernels are slower for several tokens than for one
HOST = HostCost(75, 4.5, 2, drafting=1.1)


def _weights(module: nn.Module) -> list[Tensor]:
    return [part.weight for part in module.modules() if isinstance(part, Linear)]


def _pass(weights: list[Tensor], rows: int) -> Cost:
    launches = LAUNCHES_PER_LINEAR * len(weights)
    fixed = launches * LAUNCH + sum(weight.nbytes for weight in weights) / BYTES
    return Cost(fixed, rows * (launches * ROW + sum(weight.numel() for weight in weights) / PRODUCTS))


def _total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _drafting(drafter: LearnedDrafter, width: int) -> list[Cost]:
    head, output = _weights(drafter.head), [drafter.model.output_weight]
    # Catching up without attending takes the first projections only.
    catching_up = _pass(head[: 1 + len(drafter.head.attentions())], width)
    if width == 1:
        return [catching_up]
    ahead = drafter.ahead(width - 1)
    passes = [_pass(head, width) if drafter.peeks else catching_up, *ahead.passes * [_pass(head, ahead.rows)]]
    # A tree's depth also ranks the logits and reorders the nodes.
    return [*passes, *ahead.depths * [_pass(output, ahead.fan), Cost(6 * LAUNCH * (ahead.fan > 1), 0)]]


def step_costs(model: GDPModel, context: DynamicInferenceContext, learned: LearnedDrafter | None) -> dict[int, Cost]:
    target = [*_weights(model.decoder), model.output_weight]
    state = sum(tensor[0].nbytes for tensor in context.states.tensors) / BYTES / 2  # a step reads only part
    costs = {}
    for width in widths(context.max_step):
        fixed, per_sample = _pass(target, width)
        verifying = Cost(fixed, per_sample + state)
        if width > 1:
            verifying = Cost(fixed * WIDE_STEP + LAUNCH, per_sample + state * WIDE_STATE)
        costs[width] = _total([verifying, *(_drafting(learned, width) if learned else [])])
    return costs
