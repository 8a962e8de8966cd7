"""What a layer is told about a pass, and how Megatron's [sequence, batch, hidden] inputs map onto packed rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from ..ops.attention import AttentionCache
from ..ops.batch import Batch
from ..ops.checks import INTEGERS, check_tensor
from ..ops.mixer import MixerCache
from .parallel import Exchange, Split


@dataclass(frozen=True)
class PassContext:
    """Passed as `inference_context`. `caches` is keyed by layer number; with none, segments are whole sequences."""

    batch: Batch
    caches: Mapping[int, MixerCache | AttentionCache] = field(default_factory=dict)
    rotary: Tensor | None = None  # the RoPE of a stock HybridModel, as rotary_steps
    exchange: Exchange | None = None  # if a rank has only some of the batch's rows

    def cache[Cache](self, layer_number: int, kind: type[Cache]) -> Cache | None:
        if not self.caches:
            return None
        found = self.caches.get(layer_number)
        if not isinstance(found, kind):
            raise ValueError(f"caches has {type(found).__name__} for layer {layer_number}; expected {kind.__name__}")
        return found


def describe_pass(
    sequences: int,
    length: int,
    device: torch.device,
    given: object,
    packed: PackedSeqParams | None,
    split: Split | None = None,
) -> PassContext:
    """The context of `sequences` rows of `length` tokens, from Megatron's inference_context and packed_seq_params.

    Under a `split`, `length` counts this rank's tokens and `packed` describes those of all ranks.
    """
    if given is not None:
        if not isinstance(given, PassContext):
            raise ValueError(
                f"inference_context is a {type(given).__name__}; GDP layers take a PassContext. "
                "Generate with megatron_gdp.LLM"
            )
        if packed is not None:
            raise ValueError("packed_seq_params was given beside a PassContext, which describes the batch; pass one")
        return given
    if split is None or split.token_parts == 1:
        return PassContext(_batch(sequences, length, device, packed))
    batch = _batch(sequences, length * split.token_parts, device, packed)
    return PassContext(batch, exchange=split.exchange(batch, sequences, length))


def _batch(sequences: int, length: int, device: torch.device, packed: PackedSeqParams | None) -> Batch:
    if packed is None:
        return Batch.uniform(sequences, length, device)
    if not isinstance(packed, PackedSeqParams):
        raise ValueError(f"packed_seq_params is a {type(packed).__name__}; expected Megatron's PackedSeqParams")
    if sequences != 1:
        raise ValueError(f"packed_seq_params needs a batch size of 1, got {sequences}; join the rows into one")
    offsets = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
    check_tensor("packed_seq_params.cu_seqlens_q", offsets, ["sequences + 1"], INTEGERS)
    if packed.total_tokens is not None:
        # Megatron counts the tokens after the last offset as one more sequence.
        offsets = F.pad(offsets, (0, 1), value=packed.total_tokens)
    return Batch.packed(offsets, length, device)


def to_rows(x: Tensor) -> Tensor:
    """[s, b, h] -> [b * s, h], each sequence in consecutive rows. Free when b is 1."""
    return x.transpose(0, 1).flatten(0, 1)


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of `to_rows(like)`, for rows of any width."""
    return rows.unflatten(0, (like.shape[1], like.shape[0])).transpose(0, 1).contiguous()
