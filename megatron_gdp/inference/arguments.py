"""Turns what a caller hands to an LLM into models and token ids, or refuses it by name."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.module import Float16Module

from ..models import ByteTokenizer, GDPModel, Tokenizer, load_checkpoint
from ..models.model import check_model
from ..ops.attention import PAGE_TOKENS
from . import checks
from .context import DynamicInferenceContext
from .pages import pages_for
from .sampling_params import SamplingParams

DEFAULT_CONTEXT = 8192


def open_model(model: Any) -> tuple[GDPModel, Tokenizer | None]:
    if isinstance(model, str | os.PathLike):
        return load_checkpoint(model)
    while isinstance(model, DistributedDataParallel | Float16Module):
        model = model.module
    model = check_model(model)
    return model, ByteTokenizer() if model.model_config.vocab_size == ByteTokenizer.vocab_size else None


def context_length(model: GDPModel, max_context: int | None) -> int:
    trained = model.model_config.max_position_embeddings
    if max_context is None:
        return min(DEFAULT_CONTEXT, trained or DEFAULT_CONTEXT)
    if trained and max_context > trained:
        warnings.warn(
            f"max_context is {max_context}, but the weights were made for max_position_embeddings={trained}; "
            "expect poor output beyond that",
            stacklevel=3,
        )
    return max_context


def one_each(name: str, values: Any, count: int) -> list[Any]:
    plain = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(plain, str) or not isinstance(plain, Sequence):
        return [plain] * count
    if len(plain) != count:
        raise ValueError(f"{name} has {len(plain)} items; expected a single value, or {count}, one for each sequence")
    return list(plain)


def encode(name: str, prompt: object, tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    if isinstance(prompt, str):
        if tokenizer is None:
            raise checks.refusal(name, prompt, "token ids, since this LLM has no tokenizer")
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise checks.refusal(name, prompt, "valid Unicode, without lone surrogates") from None
        prompt = tokenizer.encode(prompt)
    if not (token_ids := checks.token_ids(name, prompt, vocab_size)):
        raise ValueError(f"{name} is empty; expected at least one token")
    return token_ids


def check_request(
    name: str, length: int, params: object, context: DynamicInferenceContext, tokenizer: Tokenizer | None
) -> SamplingParams:
    """Refuse a prompt of `length` tokens that could not finish even with the whole engine to itself."""
    params, max_context = SamplingParams() if params is None else params, context.max_context
    if length >= max_context:
        raise ValueError(
            f"{name} has {length} tokens; expected at most {max_context - 1}, "
            f"so that one more fits in max_context={max_context}"
        )
    if not isinstance(params, SamplingParams):
        raise checks.refusal("params", params, "a SamplingParams")
    needed = min(length + params.max_tokens, max_context) - 1  # the last token is never read
    if pages_for(needed) > context.pools.pages:
        raise ValueError(
            f"{name} has {length} tokens, and with max_tokens={params.max_tokens} needs keys and values for {needed}; "
            f"expected at most kv_cache_tokens={context.pools.pages * PAGE_TOKENS}"
        )
    checks.token_ids("stop_token_ids", params.stop_token_ids, context.vocab_size)
    if params.stop and tokenizer is None:
        raise checks.refusal("stop", params.stop, "stop_token_ids, since this LLM has no tokenizer")
    return params
