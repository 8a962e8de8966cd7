"""Many tensors in one allocation, so that one launch copies a row of all of them."""

from .op import Arena

__all__ = ["Arena"]
