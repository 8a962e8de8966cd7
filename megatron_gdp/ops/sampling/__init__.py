"""Seeded sampling whose noise depends only on (seed, sample index, position, token id)."""

from .op import sample

__all__ = ["sample"]
