"""Drafters guess the next tokens. They change how many steps a request takes, and never its result."""

from .base import Drafter, Drafts, History
from .ngram import NgramDrafter

__all__ = ["Drafter", "Drafts", "History", "NgramDrafter"]
