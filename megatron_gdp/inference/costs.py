"""What a decode step should cost at each width, in microseconds, from the model's sizes. Only the ratios matter."""

from collections.abc import Iterable

from torch import Tensor, nn

from ..layers import Linear
from ..models import GDPModel
from .context import DynamicInferenceContext
from .drafters.learned import LearnedDrafter
from .pace import Cost, HostCost, widths
from .speculation import Speculation

# Fitted to an H200's steps. They are constants, so that a workload takes the same steps on every run.
LAUNCH = 1.36
BYTES = 3e6  # read in a microsecond
PRODUCTS = 2e8  # multiplied and added in a microsecond
LAUNCHES_PER_LINEAR = 2.5
FOLLOWING, PICKING, RANKING = 4, 3.5, 14  # launches: for any head, at each depth of a draft, and more for a tree
CHAIN_STEP, TREE_STEP = 0.08, 0.1  # what the model's launches lose to a chain, or to each row of a tree
STATE, CHAIN_STATE, TREE_STATE = 0.95, 0.53, 0.9  # reads of a sample's recurrent state: for one token, or for each row
FEWEST_ROWS = 4  # a narrower step with drafts takes as long for a state
HOST = HostCost(75, 4.5, 2, drafting=1.1)


def _weights(module: nn.Module) -> list[Tensor]:
    return [part.weight for part in module.modules() if isinstance(part, Linear)]


def _pass(weights: list[Tensor], rows: int) -> Cost:
    launches = LAUNCHES_PER_LINEAR * len(weights)
    fixed = launches * LAUNCH + sum(weight.nbytes for weight in weights) / BYTES
    return Cost(fixed, rows * sum(weight.numel() for weight in weights) / PRODUCTS)


def _total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _drafting(drafter: LearnedDrafter, width: int) -> list[Cost]:
    head, output = _weights(drafter.head), [drafter.model.output_weight]
    # Catching up without attending takes the first projections only.
    catching_up = _pass(head[: 1 + len(drafter.head.attentions())], width)
    following = Cost(FOLLOWING * LAUNCH, 0)
    if width == 1:
        return [following, catching_up]
    ahead = drafter.ahead(width - 1)
    passes = [_pass(head, width) if drafter.peeks else catching_up, *ahead.passes * [_pass(head, ahead.rows)]]
    picking = Cost((PICKING + RANKING * (ahead.fan > 1)) * LAUNCH, 0)
    return [following, *passes, *ahead.depths * [_pass(output, ahead.fan), picking]]


def step_costs(model: GDPModel, context: DynamicInferenceContext, speculation: Speculation) -> dict[int, Cost]:
    target, learned = [*_weights(model.decoder), model.output_weight], speculation.learned
    state = sum(tensor[0].nbytes for tensor in context.states.tensors) / BYTES
    costs = {}
    for width in widths(context.max_step):
        fixed, per_sample = _pass(target, width)
        verifying = Cost(fixed, per_sample + state * STATE)
        if width > 1:
            branching = speculation.trees and width > 2
            slower, reads = (TREE_STEP * width, TREE_STATE) if branching else (CHAIN_STEP, CHAIN_STATE)
            verifying = Cost(fixed * (1 + slower) + LAUNCH, per_sample + state * reads * max(width, FEWEST_ROWS))
        costs[width] = _total([verifying, *(_drafting(learned, width) if learned else [])])
    return costs
