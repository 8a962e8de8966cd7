"""A 64-bit digest of many tensors' bytes, from one read of them."""

from .op import Fingerprint

__all__ = ["Fingerprint"]
