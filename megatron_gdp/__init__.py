"""Gated delta product models whose training, prefill, decode and speculation give the same bits."""

import importlib
import logging
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .inference import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams"]

# On import, Megatron announces libraries and features that this package does not use, and torch a compiler.
warnings.filterwarnings(
    "ignore",
    "Transformer Engine and Apex are not installed|MimoModelConfig is experimental",
    UserWarning,
    r"megatron\.",
)
logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in record.getMessage())


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that importing megatron_gdp.ops imports no Megatron.
    if name in __all__:
        return getattr(importlib.import_module(".inference", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
