"""Chains around flash-linear-attention's recurrence. Its packed calls upload tables, which no graph can hold."""

import torch
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_product import chunk_gated_delta_product
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch import Tensor

from .inputs import NORM_EPS, G, H, Layer, M, recurrence_inputs, zeros
from .peer_megatron import StepChain
from .sizes import Pack, Step
from .stages import gated_norm, norm_group, packing, prepare_sequences
from .timing import Subject, replayed, replayed_training


@torch.inference_mode()
def decode(work: Step) -> Subject:
    """Its step has neither slots nor snapshots: it is spared the gathering of states, and it cannot verify drafts."""
    chain, shape = StepChain(work), work.shape
    states = list(zeros(len(chain.layers), work.requests, shape.H, shape.K, shape.V))

    def recur(index: int, layer: Layer) -> Tensor:
        q, k, v, beta, g = chain.prepare(index, layer)
        output, state = fused_recurrent_gated_delta_rule(
            q, k, v, g, beta=beta, initial_state=states[index], output_final_state=True, use_qk_l2norm_in_kernel=True
        )
        if not torch.cuda.is_current_stream_capturing():  # a graph must go on finding the state that it read
            states[index] = state
        return output[:, -1]

    return chain.subject(recur, sum(state.nbytes for state in states))


def _recur(layer: Layer, batch: int, packed: dict[str, Tensor], final_state: bool) -> tuple[Tensor, Tensor]:
    """z and the recurrence's output. With one Householder step it has a faster op, which takes key groups."""
    steps = layer.shape.M
    z, *inputs = prepare_sequences(layer, batch, packed, expand=steps > 1)
    if steps == 1:
        return z, chunk_gated_delta_rule(*inputs, output_final_state=final_state, **packed)[0]
    return z, chunk_gated_delta_product(*inputs, steps, output_final_state=final_state, **packed)[0]


@torch.inference_mode()
def prefill(pack: Pack) -> Subject:
    layer, (batch, packed) = Layer.draw(sum(pack.lengths), pack.shape), packing(pack.lengths)
    return replayed(lambda: gated_norm(layer, _recur(layer, batch, packed, True)[1]), capture=not packed)


def train(pack: Pack) -> Subject:
    layer, (batch, packed) = Layer.draw(sum(pack.lengths), pack.shape), packing(pack.lengths)

    def forward() -> Tensor:
        z, output = _recur(layer, batch, packed, False)
        return rmsnorm_fn(output.flatten(2), layer.norm_weight, None, z, NORM_EPS, norm_group(layer), False)

    return replayed_training(forward, layer.tensors(), capture=not packed)


def _op_inputs(sequences: int, tokens: int, key_heads: int) -> list[Tensor]:
    """Key groups are expanded beforehand, outside the timed region."""
    q, k, *others = recurrence_inputs(sequences, tokens, key_heads)
    return [*(x.repeat_interleave(H // key_heads, 2) for x in (q, k)), *others]


def train_op(sequences: int, tokens: int, key_heads: int) -> Subject:
    leaves = _op_inputs(sequences, tokens, key_heads)
    return replayed_training(lambda: chunk_gated_delta_product(*leaves, M)[0], leaves)


@torch.inference_mode()
def eager_op(tokens: int) -> Subject:
    inputs = _op_inputs(1, tokens, G)
    return replayed(lambda: chunk_gated_delta_product(*inputs, M)[0], capture=False)
