"""Manifold-constrained hyper-connections (mHC): a residual of several streams, mixed anew around each sublayer."""

from .layout import STREAM_COUNTS, InputNorm, Mixing
from .op import expand_streams, hyper_connect, hyper_head, mean_of_streams

__all__ = ["STREAM_COUNTS", "InputNorm", "Mixing", "expand_streams", "hyper_connect", "hyper_head", "mean_of_streams"]
