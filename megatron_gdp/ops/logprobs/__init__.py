"""Logprobs of given tokens over a large vocabulary; cross-entropy is their negative."""

from .op import Ranking, rank_logits, token_logprobs
from .reference import IGNORED_TARGET

__all__ = ["IGNORED_TARGET", "Ranking", "rank_logits", "token_logprobs"]
