"""The bookkeeping of an inference step, done on the device: lay out, apply penalties, accept and commit."""

from .op import commit_step, commit_tree, lay_out_step, lay_out_tree, penalize_step
from .tables import Committed, Field, Layout, Plan, Result, Setting

__all__ = [
    "Committed",
    "Field",
    "Layout",
    "Plan",
    "Result",
    "Setting",
    "commit_step",
    "commit_tree",
    "lay_out_step",
    "lay_out_tree",
    "penalize_step",
]
