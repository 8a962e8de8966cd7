"""The gated activation of the MLP."""

from .op import swiglu

__all__ = ["swiglu"]
