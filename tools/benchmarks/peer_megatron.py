"""Megatron-Core's inference chains, as its GatedDeltaProductMixer runs them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from megatron.core.inference.text_generation_controllers.mtp_utils_triton import mamba_state_selective_copy
from megatron.core.ssm.ops import gdp
from megatron.core.ssm.ops.common.causal_conv1d_triton import causal_conv1d_update
from megatron.core.ssm.ops.common.causal_conv1d_varlen import causal_conv1d_varlen_fn
from torch import Tensor

from .inputs import DEVICE, Layer, StepLayers, offsets, shuffled, zeros
from .sizes import HISTORY, TAPS, Pack, Step
from .stages import gated_norm
from .timing import Subject, replayed


def _prepare(kernel: Callable[..., tuple[Tensor, ...]], layer: Layer, x: Tensor, gates: Tensor) -> tuple[Tensor, ...]:
    H, G, K, V, M = layer.shape
    return kernel(x, gates, layer.a_log, layer.dt_bias, M, H, G, V, K)


class SlotStates:
    """Every layer's state for each slot and, when there are drafts, a snapshot of it after each token."""

    def __init__(self, work: Step, stack: StepLayers, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.slots, places = stack.slots, (len(stack.layers), work.requests)
        self.current = zeros(*places, *shape, dtype=dtype)
        self.snapshots = zeros(*places, work.tokens, *shape, dtype=dtype) if work.tokens > 1 else None
        self.prefilling, self.drafts = torch.zeros_like(self.slots), torch.full_like(self.slots, work.accepted - 1)

    def of_layer(self, index: int) -> tuple[Tensor, Tensor | None]:
        return self.current[index], None if self.snapshots is None else self.snapshots[index]

    def roll_back(self) -> None:
        """One launch for all layers."""
        if self.snapshots is not None:
            mamba_state_selective_copy(
                self.snapshots, self.current, self.prefilling, self.slots, self.drafts, len(self.current)
            )


class StepChain(StepLayers):
    """A peer's step around its recurrence. No other peer has a convolution with slots."""

    def __init__(self, work: Step) -> None:
        super().__init__(work)
        self.rolled_back: list[SlotStates] = []
        if work.scope == "recurrence":
            for layer in self.layers:  # ours applies it even without a convolution
                F.silu(layer.split(1)[1], inplace=True)
        else:
            self.windows = self.slot_states((work.shape.widths[1], TAPS), torch.bfloat16)

    def slot_states(self, shape: tuple[int, ...], dtype: torch.dtype) -> SlotStates:
        self.rolled_back.append(SlotStates(self.work, self, shape, dtype))
        return self.rolled_back[-1]

    def prepare(self, index: int, layer: Layer, interleaved: bool = True) -> tuple[Tensor, ...]:
        """q, k, v, beta and g for every head. Interleaved, q and g have a row for each Householder step."""
        _, x, gates = layer.split(self.work.requests)
        if self.work.scope != "recurrence":
            window, snapshots = self.windows.of_layer(index)
            x = causal_conv1d_update(x, window, layer.conv_weight.squeeze(1), None, "silu", self.slots, snapshots)
        return _prepare(gdp.gdp_decode_prepare if interleaved else gdp.gdp_prefill_prepare, layer, x, gates)

    def subject(self, recur: Callable[[int, Layer], Tensor], own_bytes: int = 0) -> Subject:
        """The last layer, whose output is compared, first gets the history that ours has.

        `own_bytes` are those of the states that `recur` keeps outside `slot_states`.
        """

        def roll_back() -> None:
            for states in self.rolled_back:
                states.roll_back()

        def run() -> Tensor:
            output = self.run(lambda index, layer: gated_norm(layer, recur(index, layer)), F.linear)
            roll_back()
            return output

        for _ in range(HISTORY // self.work.accepted):
            recur(len(self.layers) - 1, self.layers[-1])
            roll_back()
        kept = (x for states in self.rolled_back for x in (states.current, states.snapshots) if x is not None)
        return self.timed(run, own_bytes + sum(x.nbytes for x in kept))


@torch.inference_mode()  # also what turns Megatron's dependent launches on
def step(work: Step) -> Subject:
    chain, (H, _, K, V, M) = StepChain(work), work.shape
    states = chain.slot_states((H, K, V), torch.float32)

    def recur(index: int, layer: Layer) -> Tensor:
        (q, k, v, beta, g), (state, snapshots) = chain.prepare(index, layer), states.of_layer(index)
        return gdp.fused_recurrent_gated_delta_rule_update(
            q, k, v, g, beta, use_qk_l2norm_in_kernel=True, state=state, state_indices=chain.slots,
            intermediate_states=snapshots, steps_per_token=M, compact_output=True,
        )[0]  # fmt: skip

    return chain.subject(recur)


@torch.inference_mode()
def prefill(pack: Pack) -> Subject:
    lengths, (H, _, K, V, M) = pack
    rows, host = sum(lengths), offsets(lengths)
    layer, slots, cu_seqlens = Layer.draw(rows, pack.shape), shuffled(len(lengths)), host.to(DEVICE)
    sequence = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(host.diff()).to(DEVICE)
    start, state = cu_seqlens[sequence], zeros(len(lengths), H, K, V)
    chunks, expanded_chunks, chunk_offsets = (
        torch.tensor(values, dtype=torch.int32, device=DEVICE)
        for values in gdp.build_gdp_chunk_descriptors(host.tolist(), len(lengths), M, rows)[:3]
    )

    def run() -> Tensor:
        _, x, gates = layer.split(1)
        x = causal_conv1d_varlen_fn(
            x[0].contiguous(), layer.conv_weight.squeeze(1), None, cu_seqlens, None, "silu", sequence, start
        )
        q, k, v, beta, g = _prepare(gdp.gdp_prefill_prepare, layer, x[None], gates)
        output, _ = gdp.chunk_gated_delta_product_varlen(
            q, k, v, g, beta, M, cu_seqlens, use_qk_l2norm_in_kernel=True, chunk_indices=chunks.view(-1, 2),
            chunk_indices_dp=expanded_chunks.view(-1, 2), chunk_offsets=chunk_offsets, state=state, state_indices=slots,
        )  # fmt: skip
        return gated_norm(layer, output)

    return replayed(run)
