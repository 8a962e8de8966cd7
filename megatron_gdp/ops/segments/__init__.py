"""How kernels read a batch's segments, and the tables that cut them into spans and pieces."""

from ..arithmetic.backend import Twins
from . import kernel, reference

plan_spans = Twins(kernel.plan_spans, reference.plan_spans)
cut_piece = Twins(kernel.cut_piece, reference.cut_piece)
