"""Random inputs that are the same for every contender."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .sizes import HIDDEN, TAPS, VOCAB, Shape, Step
from .timing import Subject, replayed

DEVICE = torch.device("cuda", 0)
H, G, K, V, M = Shape()
NORM_EPS = 1e-5
ROTATED_BYTES = 256 << 20  # several times any L2 cache


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def copies(nbytes: int) -> int:
    """How many buffers of this size to go through, so that each has left the cache when its turn comes again."""
    return -(-ROTATED_BYTES // nbytes)


def shuffled(count: int) -> Tensor:
    return torch.randperm(count, dtype=torch.int32, device=DEVICE)


def offsets(lengths: tuple[int, ...]) -> Tensor:
    """cu_seqlens, on the host."""
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def prompts(requests: int, tokens: int, seed: int = 0) -> list[list[int]]:
    return torch.randint(VOCAB, (requests, tokens), generator=torch.Generator().manual_seed(seed)).tolist()


@dataclass(frozen=True)
class Layer:
    """The mixer core's input, [rows, z | v k q | b a], and its parameters as a new layer draws them."""

    shape: Shape
    projected: Tensor
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor

    @classmethod
    def draw(cls, rows: int, shape: Shape) -> "Layer":
        inner, conv, _ = shape.widths
        a_log = zeros(shape.H).uniform_(1e-6, 16).log()
        dt_bias = zeros(shape.H).uniform_(math.log(1e-3), math.log(0.1)).exp().expm1().log()
        conv_weight = random(conv, 1, TAPS).uniform_(-(TAPS**-0.5), TAPS**-0.5)
        return cls(shape, random(rows, sum(shape.widths)), conv_weight, a_log, dt_bias, conv_weight.new_ones(inner))

    def tensors(self) -> list[Tensor]:
        return [self.projected, self.conv_weight, self.a_log, self.dt_bias, self.norm_weight]

    def split(self, sequences: int) -> tuple[Tensor, ...]:
        """Views of z, of the convolution's input and of the gates' inputs, each [sequences, tokens, width]."""
        return self.projected.unflatten(0, (sequences, -1)).split(self.shape.widths, -1)


class StepLayers:
    """The layers of a timed step, each with a state of its own. Draw them first, so that all contenders' are equal."""

    def __init__(self, step: Step) -> None:
        widths, rows, whole = step.shape.widths, step.requests * step.tokens, step.scope == "mixer"
        nbytes = 4 * step.requests * step.shape.state + whole * 2 * HIDDEN * (sum(widths) + widths[0])
        # Several, so that the gap between replays is shared, unless one takes long enough.
        count = max(copies(nbytes), min(4, copies(nbytes // 4))) if step.graph else 4
        self.work, self.layers = step, [Layer.draw(rows, step.shape) for _ in range(count)]
        self.slots, self._hidden = shuffled(step.requests), random(rows, HIDDEN)
        self._projections = [
            (random(sum(widths), HIDDEN) * HIDDEN**-0.5, random(HIDDEN, widths[0])) for _ in range(count * whole)
        ]
        for layer, (inward, _) in zip(self.layers, self._projections, strict=False):
            layer.projected.copy_(F.linear(self._hidden, inward))

    def run(self, core: Callable[[int, Layer], Tensor], linear: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The last layer's output."""
        for index, layer in enumerate(self.layers):
            if self._projections:
                inward, outward = self._projections[index]
                output = linear(
                    core(index, dataclasses.replace(layer, projected=linear(self._hidden, inward))), outward
                )
            else:
                output = core(index, layer)
        return output

    def timed(self, run: Callable[[], Tensor], state_bytes: int) -> Subject:
        """One layer of `run`, whose layers together keep `state_bytes` between steps."""
        subject = replayed(run, len(self.layers), self.work.graph)
        subject.facts["state_mib"] = state_bytes / len(self.layers) / self.work.requests / 2**20
        return subject


def recurrence_inputs(sequences: int, tokens: int, key_heads: int) -> list[Tensor]:
    """q, k, v, g and beta for the bare op."""
    layer = Layer.draw(1, Shape())
    q, k = (F.normalize(random(sequences, rows, key_heads, K), dim=-1) for rows in (tokens, tokens * M))
    g = -layer.a_log.exp() * F.softplus(random(sequences, tokens, H) + layer.dt_bias)
    return [q, k, random(sequences, tokens * M, H, V), g, random(sequences, tokens * M, H).sigmoid()]
