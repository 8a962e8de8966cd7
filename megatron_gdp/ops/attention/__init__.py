"""Causal attention with one arithmetic for whole sequences, chunked prefill, paged decode and verify."""

from .layout import PAGE_TOKENS, AttentionCache, AttentionShape, HeadNorm
from .op import attention_core, write_pages
from .rotate_reference import rotary_steps

__all__ = [
    "PAGE_TOKENS",
    "AttentionCache",
    "AttentionShape",
    "HeadNorm",
    "attention_core",
    "rotary_steps",
    "write_pages",
]
