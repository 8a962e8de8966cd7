"""Megatron-Core's inference chains, as its GatedDeltaProductMixer runs them."""

import torch
from megatron.core.inference.text_generation_controllers.mtp_utils_triton import mamba_state_selective_copy
from megatron.core.ssm.ops import gdp
from megatron.core.ssm.ops.common.causal_conv1d_triton import causal_conv1d_update
from megatron.core.ssm.ops.common.causal_conv1d_varlen import causal_conv1d_varlen_fn
from torch import Tensor

from .inputs import ACCEPTED, CONV, DEVICE, TAPS, G, H, K, Layer, M, V, layer_count, offsets, random, shuffled
from .stages import gated_norm
from .timing import Subject, replayed


class SlotStates:
    """Every layer's state for each slot and, when there are drafts, a snapshot of it after each token."""

    def __init__(self, slots: Tensor, tokens: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        layers = layer_count(len(slots))
        self.slots, self.current = slots, random(layers, len(slots), *shape, dtype=dtype)
        self.snapshots = random(layers, len(slots), tokens, *shape, dtype=dtype) if tokens > 1 else None
        self.prefilling, self.accepted_drafts = torch.zeros_like(slots), torch.full_like(slots, ACCEPTED - 1)

    def of_layer(self, index: int) -> tuple[Tensor, Tensor | None]:
        return self.current[index], None if self.snapshots is None else self.snapshots[index]

    def roll_back(self) -> None:
        """One launch for all layers."""
        if self.snapshots is not None:
            mamba_state_selective_copy(
                self.snapshots, self.current, self.prefilling, self.slots, self.accepted_drafts, len(self.current)
            )


class StepFront:
    """The layers of a timed step and their stages before the recurrence. No other peer has a convolution with slots."""

    def __init__(self, requests: int, tokens: int) -> None:
        self.layers = [Layer.draw(requests * tokens) for _ in range(layer_count(requests))]
        self.slots = shuffled(requests)
        self.windows = SlotStates(self.slots, tokens, (CONV, TAPS), torch.bfloat16)

    def prepare(self, index: int, interleaved: bool = True) -> tuple[Tensor, ...]:
        """q, k, v, beta and g for every head. Interleaved, q and g have a row for each Householder step."""
        layer, (window, snapshots) = self.layers[index], self.windows.of_layer(index)
        _, x, gates = layer.split(len(self.slots))
        x = causal_conv1d_update(x, window, layer.conv_weight.squeeze(1), None, "silu", self.slots, snapshots)
        prepare = gdp.gdp_decode_prepare if interleaved else gdp.gdp_prefill_prepare
        return prepare(x, gates, layer.a_log, layer.dt_bias, M, H, G, V, K)


@torch.inference_mode()  # also what turns Megatron's dependent launches on
def step(requests: int, tokens: int) -> Subject:
    front = StepFront(requests, tokens)
    states = SlotStates(front.slots, tokens, (H, K, V), torch.float32)

    def run() -> Tensor:
        for index, layer in enumerate(front.layers):
            (q, k, v, beta, g), (state, snapshots) = front.prepare(index), states.of_layer(index)
            output, _ = gdp.fused_recurrent_gated_delta_rule_update(
                q, k, v, g, beta, use_qk_l2norm_in_kernel=True, state=state, state_indices=front.slots,
                intermediate_states=snapshots, steps_per_token=M, compact_output=True,
            )  # fmt: skip
            output = gated_norm(layer, output)
        states.roll_back()
        front.windows.roll_back()
        return output

    return replayed(run, len(front.layers))


@torch.inference_mode()
def prefill(lengths: tuple[int, ...]) -> Subject:
    rows, host = sum(lengths), offsets(lengths)
    layer, slots, cu_seqlens = Layer.draw(rows), shuffled(len(lengths)), host.to(DEVICE)
    sequence = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(host.diff()).to(DEVICE)
    start, state = cu_seqlens[sequence], random(len(lengths), H, K, V, dtype=torch.float32)
    chunks, expanded_chunks, chunk_offsets = (
        torch.tensor(values, dtype=torch.int32, device=DEVICE)
        for values in gdp.build_gdp_chunk_descriptors(host.tolist(), len(lengths), M, rows)[:3]
    )

    def run() -> Tensor:
        _, x, gates = layer.split(1)
        x = causal_conv1d_varlen_fn(
            x[0].contiguous(), layer.conv_weight.squeeze(1), None, cu_seqlens, None, "silu", sequence, start
        )
        q, k, v, beta, g = gdp.gdp_prefill_prepare(x[None], gates, layer.a_log, layer.dt_bias, M, H, G, V, K)
        output, _ = gdp.chunk_gated_delta_product_varlen(
            q, k, v, g, beta, M, cu_seqlens, use_qk_l2norm_in_kernel=True, chunk_indices=chunks.view(-1, 2),
            chunk_indices_dp=expanded_chunks.view(-1, 2), chunk_offsets=chunk_offsets, state=state, state_indices=slots,
        )  # fmt: skip
        return gated_norm(layer, output)

    return replayed(run)
