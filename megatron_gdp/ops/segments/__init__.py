"""How kernels read a batch's segments, and the table that cuts them into spans of bounded length."""

from ..arithmetic.backend import Twins
from . import kernel, reference

plan_spans = Twins(kernel.plan_spans, reference.plan_spans)
