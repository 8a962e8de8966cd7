"""LayerNorm, for Transformer Engine's layers, which bring the checks and the autograd."""

from ..arithmetic.backend import Twins
from .kernels import launch_layer_norm_backward, launch_layer_norm_forward
from .reference import layer_norm_backward_reference, layer_norm_forward_reference

layer_norm_forward = Twins(launch_layer_norm_forward, layer_norm_forward_reference)
layer_norm_backward = Twins(launch_layer_norm_backward, layer_norm_backward_reference)

__all__ = ["layer_norm_backward", "layer_norm_forward"]
