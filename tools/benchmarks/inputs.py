"""Shapes of the `800m` preset, and random inputs that are the same for every contender."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

DEVICE = torch.device("cuda", 0)
HIDDEN, FFN, VOCAB = 1024, 4096, 131072
PATTERN = "M-M-M--M-*M-M-M-M--*M-M-M-M-*M--M-M-M-*M-M--M-M-"
ATTENTION = (16, 8, 64)  # heads, groups and their width
H, G, K, V, M = 32, 8, 128, 64, 3
INNER, CONV, GATES = H * V, M * H * V + (M + 1) * G * K, (M + 1) * H
TAPS = 4
NORM_EPS = 1e-5
ACCEPTED = 3  # of a verify step's 4 tokens
ROTATED_BYTES = 256 << 20  # several times any L2 cache


class Engine(NamedTuple):
    """The peer's engine cannot run attention layers without flash-attn, so by default neither has them."""

    slots: int
    drafts: int = 0
    pattern: str = PATTERN.replace("*", "")
    step_tokens: int = 2304
    context: int = 512


class Load(NamedTuple):
    requests: int
    prompt_tokens: int = 64
    top_p: float | None = None  # sample and report logprobs; None is greedy


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def copies(nbytes: int) -> int:
    """How many buffers of this size to go through, so that each has left the cache when its turn comes again."""
    return -(-ROTATED_BYTES // nbytes)


def layer_count(requests: int) -> int:
    """Layers in a timed decode or verify step, each with a state of its own."""
    return max(4, copies(requests * H * K * V * 4))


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

    projected: Tensor
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor

    @classmethod
    def draw(cls, rows: int) -> "Layer":
        a_log = torch.empty(H, device=DEVICE).uniform_(1e-6, 16).log()
        dt_bias = torch.empty(H, device=DEVICE).uniform_(math.log(1e-3), math.log(0.1)).exp().expm1().log()
        conv_weight = random(CONV, 1, TAPS).uniform_(-(TAPS**-0.5), TAPS**-0.5)
        return cls(random(rows, INNER + CONV + GATES), conv_weight, a_log, dt_bias, conv_weight.new_ones(INNER))

    def tensors(self) -> list[Tensor]:
        return list(vars(self).values())

    def split(self, sequences: int) -> tuple[Tensor, ...]:
        """Views of z, of the convolution's input and of the gates' inputs, each [sequences, tokens, width]."""
        return self.projected.unflatten(0, (sequences, -1)).split([INNER, CONV, GATES], -1)


def recurrence_inputs(sequences: int, tokens: int, key_heads: int) -> list[Tensor]:
    """q, k, v, g and beta for the bare op."""
    layer = Layer.draw(1)
    q, k = (F.normalize(random(sequences, rows, key_heads, K), dim=-1) for rows in (tokens, tokens * M))
    g = -layer.a_log.exp() * F.softplus(random(sequences, tokens, H) + layer.dt_bias)
    return [q, k, random(sequences, tokens * M, H, V), g, random(sequences, tokens * M, H).sigmoid()]
