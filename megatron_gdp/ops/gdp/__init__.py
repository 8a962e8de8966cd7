"""The gated delta product: one chunk arithmetic for training, prefill, decode and verification."""

from .op import gated_delta_product

__all__ = ["gated_delta_product"]
