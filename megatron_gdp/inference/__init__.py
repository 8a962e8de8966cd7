"""Continuous batching with speculative steps, on the same model and arithmetic as training."""

from .context import DynamicInferenceContext
from .drafters import Drafter, Drafts, History, NgramDrafter
from .llm import LLM
from .request import Completion, Delta
from .sampling_params import SamplingParams
from .stats import Stats

__all__ = [
    "LLM",
    "Completion",
    "Delta",
    "Drafter",
    "Drafts",
    "DynamicInferenceContext",
    "History",
    "NgramDrafter",
    "SamplingParams",
    "Stats",
]
