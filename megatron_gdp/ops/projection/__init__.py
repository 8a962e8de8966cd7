"""A layer's projection, with the norm before it and the SwiGLU or the residual after it."""

from .op import project

__all__ = ["project"]
