"""The bookkeeping of an inference step, done on the device: lay out, apply penalties, accept and commit."""

from .op import commit_step, lay_out_step, penalize_step
from .tables import Field, Layout, Plan, Result, Setting

__all__ = ["Field", "Layout", "Plan", "Result", "Setting", "commit_step", "lay_out_step", "penalize_step"]
