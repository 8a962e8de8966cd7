"""Drafts from each sequence's own earlier text."""

from .op import check_ngram_range, ngram_drafts

__all__ = ["check_ngram_range", "ngram_drafts"]
