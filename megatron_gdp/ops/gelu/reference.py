"""The eager twin of the GELU kernel."""

import math

from torch import Tensor

from ..arithmetic import eager

# (1 + tanh(u)) / 2 is sigmoid(2u), so GELU is x * sigmoid(x * (LINEAR + CUBIC * x²)).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = LINEAR * 0.044715


def gelu_reference(x: Tensor, bias: Tensor | None, dy: Tensor | None) -> Tensor:
    """gelu(x[rows, channels] + bias), or with `dy` its gradient with respect to x."""
    values = x.float() if bias is None else x.float() + bias.float()
    cubic = values * values * CUBIC
    gate = eager.sigmoid(values * (cubic + LINEAR))
    if dy is None:
        result = values * gate
    else:
        result = dy.float() * (gate * (1.0 + values * (1.0 - gate) * (cubic * 3.0 + LINEAR)))
    return result.to(x.dtype).contiguous()
