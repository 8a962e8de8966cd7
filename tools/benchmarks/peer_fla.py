"""Chains around flash-linear-attention's recurrence. Its packed calls upload tables, which no graph can hold."""

import torch
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_product import chunk_gated_delta_product
from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
from torch import Tensor

from .inputs import INNER, NORM_EPS, G, H, K, Layer, M, V, random, recurrence_inputs
from .peer_megatron import StepFront
from .stages import gated_norm, packing, prepare_sequences
from .timing import Subject, replayed, replayed_training


@torch.inference_mode()
def decode(requests: int) -> Subject:
    """Its step has neither slots nor snapshots: it is spared the gathering of states, and it cannot verify drafts."""
    front = StepFront(requests, 1)
    states = list(random(len(front.layers), requests, H, K, V, dtype=torch.float32))

    def run() -> Tensor:
        for index, layer in enumerate(front.layers):
            q, k, v, beta, g = front.prepare(index)
            output, _ = fused_recurrent_gated_delta_rule(
                q, k, v, g, beta=beta, initial_state=states[index], output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )  # fmt: skip
            output = gated_norm(layer, output[:, -1])
        return output

    return replayed(run, len(front.layers))


@torch.inference_mode()
def prefill(lengths: tuple[int, ...]) -> Subject:
    layer, (batch, packed) = Layer.draw(sum(lengths)), packing(lengths)

    def run() -> Tensor:
        _, *inputs = prepare_sequences(layer, batch, packed)
        return gated_norm(layer, chunk_gated_delta_product(*inputs, M, output_final_state=True, **packed)[0])

    return replayed(run, capture=not packed)


def train(lengths: tuple[int, ...]) -> Subject:
    layer, (batch, packed) = Layer.draw(sum(lengths)), packing(lengths)

    def forward() -> Tensor:
        z, *inputs = prepare_sequences(layer, batch, packed)
        output, _ = chunk_gated_delta_product(*inputs, M, **packed)
        return rmsnorm_fn(output.flatten(2), layer.norm_weight, None, z, NORM_EPS, INNER // G, norm_before_gate=False)

    return replayed_training(forward, layer.tensors(), capture=not packed)


def train_op(sequences: int, tokens: int, key_heads: int) -> Subject:
    """Key groups are expanded beforehand, outside the timed region."""
    q, k, *others = recurrence_inputs(sequences, tokens, key_heads)
    leaves = [*(x.repeat_interleave(H // key_heads, 2) for x in (q, k)), *others]
    return replayed_training(lambda: chunk_gated_delta_product(*leaves, M)[0], leaves)
