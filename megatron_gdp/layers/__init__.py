"""Megatron modules that own parameters and call the ops."""

from .attention import Attention, AttentionLayer
from .context import PassContext
from .hyper import HyperHead, HyperLayer
from .mixer import GDPLayer, GDPMixer
from .mlp import MLPLayer, SwiGLU
from .rotary import Rope
from .stack import Features, GDPStack
from .weights import Linear, RMSNorm

__all__ = [
    "Attention",
    "AttentionLayer",
    "Features",
    "GDPLayer",
    "GDPMixer",
    "GDPStack",
    "HyperHead",
    "HyperLayer",
    "Linear",
    "MLPLayer",
    "PassContext",
    "RMSNorm",
    "Rope",
    "SwiGLU",
]
