"""The tanh form of GELU with a bias, for Transformer Engine's layers, which bring the checks and the autograd."""

from ..arithmetic.backend import Twins
from .kernel import launch_gelu
from .reference import gelu_reference

gelu = Twins(launch_gelu, gelu_reference)

__all__ = ["gelu"]
