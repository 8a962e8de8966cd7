"""Seeded sampling whose noise depends only on (seed, sample index, position, token id)."""

from .op import perturb, pick, sample
from .reference import Draw

__all__ = ["Draw", "perturb", "pick", "sample"]
