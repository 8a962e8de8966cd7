"""The ways in which a model can compute one sequence's logits, as calls for `first_difference` to trace."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..layers import Attention, GDPMixer
from ..layers.context import PassContext
from ..models import GDPModel
from ..ops.attention import PAGE_TOKENS, AttentionCache
from ..ops.batch import Batch
from ..ops.mixer import MixerCache
from .diff import Call, Comparison

NEIGHBOURS = (37, 1, 300, 2048)  # tokens of the other sequences in a batch; the prompt comes after the first
PASS_TOKENS = {"chunked": 23, "verify": 4, "decode": 1}
STEPS = ("verify", "decode")


def _whole(tokens: Tensor, neighbours: Sequence[int]) -> Call:
    sequences = [tokens.flip(0).repeat(count // len(tokens) + 1)[:count] for count in neighbours]
    sequences.insert(1, tokens)
    offsets = torch.tensor([0, *map(len, sequences)], device=tokens.device).cumsum(0)
    start = sum(neighbours[:1])
    return Call((torch.cat(sequences), PassContext(Batch.from_offsets(offsets))), slice(start, start + len(tokens)))


def _cached(model: GDPModel, tokens: Tensor, size: int, max_step: int) -> Iterator[Call]:
    dtype, device, page_count = model.output_weight.dtype, tokens.device, len(tokens) // PAGE_TOKENS + 1
    caches: dict[int, MixerCache | AttentionCache] = {}
    for layer in model.modules():
        if isinstance(layer, GDPMixer):
            caches[layer.layer_number] = MixerCache.allocate(layer.shape, 1, max_step, dtype, device)
        elif isinstance(layer, Attention):
            caches[layer.layer_number] = AttentionCache.allocate(layer.shape, page_count, dtype, device)
    pages = torch.arange(page_count, dtype=torch.int32, device=device)[None]
    for position in range(0, len(tokens), size):
        count = min(size, len(tokens) - position)
        segments = torch.tensor([[0, count, 0, position, position, count]], dtype=torch.int32, device=device)
        batch = Batch(segments, max_step, count > max_step, pages)
        yield Call((tokens[position : position + count], PassContext(batch, caches)))


def _calls(model: GDPModel, tokens: Tensor, path: str) -> Iterator[Call]:
    if path in ("training", "batched"):
        yield _whole(tokens, NEIGHBOURS if path == "batched" else ())
    else:
        size = PASS_TOKENS.get(path, len(tokens))
        yield from _cached(model, tokens, size, size if path in STEPS else 1)


def compare_paths(model: GDPModel, token_ids: Sequence[int], first: str, second: str) -> Comparison:
    """The paths are "training", "batched", "prefill", "chunked", "verify" and "decode"."""
    known = ("training", "batched", "prefill", *PASS_TOKENS)
    if first not in known or second not in known:
        raise ValueError(f"the paths are {first!r} and {second!r}; expected two of {', '.join(known)}")
    if not token_ids or not 0 <= min(token_ids) <= max(token_ids) < model.model_config.vocab_size:
        raise ValueError(
            f"the prompt has the ids {list(token_ids)}; "
            f"expected at least one, from 0 to {model.model_config.vocab_size - 1}"
        )
    tokens = torch.tensor(token_ids, device=model.output_weight.device)

    def logits(tokens: Tensor, context: PassContext) -> Tensor:
        with torch.set_grad_enabled(not context.caches):
            return model(tokens[None], inference_context=context)[0]

    return Comparison(model, _calls(model, tokens, first), _calls(model, tokens, second), 0, (first, second), logits)
