"""Chains around FlashInfer's recurrence kernels, which take no key groups and have no backward."""

import torch
from fla.ops.utils.index import prepare_chunk_indices
from flashinfer.cake_gdp_backend import cake_chunk_gated_delta_product, cake_gated_delta_product_mtp
from torch import Tensor

from .inputs import DEVICE, Layer, offsets, random, shuffled, zeros
from .peer_megatron import StepChain
from .sizes import Pack, Step
from .stages import gated_norm, packing, prepare_sequences
from .timing import Subject, replayed


@torch.inference_mode()
def step(work: Step, interleaved: bool) -> Subject:
    """Each token's state goes to a slot of its own and the next step reads the accepted one, so none is copied back."""
    chain, requests, tokens, (H, _, K, V, M) = StepChain(work), work.requests, work.tokens, work.shape
    pools = list(zeros(len(chain.layers), requests * tokens, H, V, K))
    slots = shuffled(requests * tokens).view(requests, tokens)
    accepted = slots[:, work.accepted - 1].contiguous()
    output = random(requests, tokens, H, V)  # without one it would fill a new buffer with zeros

    def recur(index: int, layer: Layer) -> Tensor:
        q, k, v = (x.unflatten(1, (tokens, -1)) for x in chain.prepare(index, layer, interleaved)[:3])
        b, a = layer.split(requests)[2].unflatten(2, (M + 1, H)).split(M, 2)
        cake_gated_delta_product_mtp(
            q[:, :, -1], k, v, pools[index], accepted, layer.a_log, a[:, :, 0], layer.dt_bias, b,
            output=output, ssm_state_indices=slots if tokens > 1 else None,
        )  # fmt: skip
        return output

    return chain.subject(recur, sum(pool.nbytes for pool in pools))


@torch.inference_mode()
def prefill(pack: Pack) -> Subject:
    lengths, shape = pack
    layer, (batch, packed), host = Layer.draw(sum(lengths), shape), packing(lengths), offsets(lengths)
    cu_seqlens = host.to(DEVICE)
    if packed:
        # Left to itself the convolution uploads this table in every call, which no graph can hold.
        packed["chunk_indices"] = prepare_chunk_indices(packed["cu_seqlens"], 64)

    def run() -> Tensor:
        q, k, v, g, beta = (x.flatten(0, 1) for x in prepare_sequences(layer, batch, packed)[1:])
        output, _ = cake_chunk_gated_delta_product(
            q, k, v, g.exp(), beta, shape.M, output_final_state=True, cu_seqlens=cu_seqlens, cu_seqlens_cpu=host
        )
        return gated_norm(layer, output)

    return replayed(run)
