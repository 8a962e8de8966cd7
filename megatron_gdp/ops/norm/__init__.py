"""RMSNorm, plain or gated and grouped."""

from .op import gated_norm_backward, gated_norm_forward, gated_rms_norm, rms_norm

__all__ = ["gated_norm_backward", "gated_norm_forward", "gated_rms_norm", "rms_norm"]
