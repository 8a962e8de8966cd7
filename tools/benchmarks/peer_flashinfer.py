"""Chains around FlashInfer's recurrence kernels, which take no key groups and have no backward."""

import torch
from fla.ops.utils.index import prepare_chunk_indices
from flashinfer.cake_gdp_backend import cake_chunk_gated_delta_product, cake_gated_delta_product_mtp
from torch import Tensor

from .inputs import ACCEPTED, DEVICE, H, K, Layer, M, V, offsets, random, shuffled
from .peer_megatron import StepFront
from .stages import gated_norm, packing, prepare_sequences
from .timing import Subject, replayed


@torch.inference_mode()
def step(requests: int, tokens: int, interleaved: bool) -> Subject:
    """Each token's state goes to a slot of its own and the next step reads the accepted one, so none is copied back."""
    front = StepFront(requests, tokens)
    pools = random(len(front.layers), requests * tokens, H, V, K, dtype=torch.float32)
    slots = shuffled(requests * tokens).view(requests, tokens)
    accepted = slots[:, min(tokens, ACCEPTED) - 1].contiguous()
    output = random(requests, tokens, H, V)  # without one it would fill a new buffer with zeros

    def run() -> Tensor:
        for index, layer in enumerate(front.layers):
            q, k, v = (x.unflatten(1, (tokens, -1)) for x in front.prepare(index, interleaved)[:3])
            b, a = layer.split(requests)[2].unflatten(2, (M + 1, H)).split(M, 2)
            cake_gated_delta_product_mtp(
                q[:, :, -1], k, v, pools[index], accepted, layer.a_log, a[:, :, 0], layer.dt_bias, b,
                output=output, ssm_state_indices=slots if tokens > 1 else None,
            )  # fmt: skip
            normed = gated_norm(layer, output)
        front.windows.roll_back()
        return normed

    return replayed(run, len(front.layers))


@torch.inference_mode()
def prefill(lengths: tuple[int, ...]) -> Subject:
    layer, (batch, packed), host = Layer.draw(sum(lengths)), packing(lengths), offsets(lengths)
    cu_seqlens = host.to(DEVICE)
    if packed:
        # Left to itself the convolution uploads this table in every call, which no graph can hold.
        packed["chunk_indices"] = prepare_chunk_indices(packed["cu_seqlens"], 64)

    def run() -> Tensor:
        q, k, v, g, beta = (x.flatten(0, 1) for x in prepare_sequences(layer, batch, packed)[1:])
        output, _ = cake_chunk_gated_delta_product(
            q, k, v, g.exp(), beta, M, output_final_state=True, cu_seqlens=cu_seqlens, cu_seqlens_cpu=host
        )
        return gated_norm(layer, output)

    return replayed(run)
