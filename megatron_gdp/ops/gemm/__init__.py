"""Matrix products in which a row's bits depend on no other row."""

from .main_grad import main_grad_of, mark_accumulated
from .op import linear, matmul

__all__ = ["linear", "main_grad_of", "mark_accumulated", "matmul"]
