"""From the mixer's projection to the recurrence's inputs: causal convolution, SiLU, L2 norm and gates."""

from ..arithmetic.backend import Twins
from . import backward_kernel, forward_kernel, reference

forward = Twins(forward_kernel.forward, reference.forward)
backward = Twins(backward_kernel.backward, reference.backward)
