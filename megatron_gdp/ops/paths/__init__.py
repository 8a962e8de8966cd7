"""Trees of drafts. A tree has the rows of a chain and is stored like one; kernels gather each path from there."""

from .op import trace_paths

__all__ = ["trace_paths"]
