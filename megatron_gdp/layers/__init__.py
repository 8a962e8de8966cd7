"""Megatron modules that own parameters and call the ops."""

from .attention import Attention, AttentionLayer
from .context import PassContext
from .mixer import GDPLayer, GDPMixer
from .mlp import MLPLayer, SwiGLU
from .rotary import Rope
from .stack import GDPStack
from .weights import Linear, RMSNorm

__all__ = [
    "Attention",
    "AttentionLayer",
    "GDPLayer",
    "GDPMixer",
    "GDPStack",
    "Linear",
    "MLPLayer",
    "PassContext",
    "RMSNorm",
    "Rope",
    "SwiGLU",
]
