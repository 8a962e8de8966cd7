"""Megatron modules that own parameters and call the ops."""

from .context import PassContext
from .mixer import GDPLayer, GDPMixer
from .mlp import MLPLayer, SwiGLU
from .stack import GDPStack
from .weights import Linear, RMSNorm

__all__ = ["GDPLayer", "GDPMixer", "GDPStack", "Linear", "MLPLayer", "PassContext", "RMSNorm", "SwiGLU"]
