"""Transformer Engine's layers on this package's kernels. Importing this does not import Transformer Engine."""

from .calls import Calls
from .context import batch_invariant_gemms

__all__ = ["Calls", "batch_invariant_gemms"]
