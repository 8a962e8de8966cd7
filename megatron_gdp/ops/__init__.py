"""Tensor functions. Each runs Triton kernels on CUDA tensors and their eager twins on CPU tensors."""

from .attention import AttentionCache, AttentionShape, attention_core
from .batch import Batch
from .gdp import gated_delta_product
from .gemm import linear, matmul
from .hyper import hyper_connect, hyper_head
from .logprobs import token_logprobs
from .mixer import MixerCache, MixerOptions, MixerShape, mixer_core
from .norm import gated_rms_norm, rms_norm
from .sampling import sample
from .swiglu import swiglu

__all__ = [
    "AttentionCache",
    "AttentionShape",
    "Batch",
    "MixerCache",
    "MixerOptions",
    "MixerShape",
    "attention_core",
    "gated_delta_product",
    "gated_rms_norm",
    "hyper_connect",
    "hyper_head",
    "linear",
    "matmul",
    "mixer_core",
    "rms_norm",
    "sample",
    "swiglu",
    "token_logprobs",
]
