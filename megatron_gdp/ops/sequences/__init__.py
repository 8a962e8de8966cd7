"""The bookkeeping of an inference step, done on the device: lay out its rows, then accept drafts and commit."""

from .op import commit_step, lay_out_step
from .tables import Field, Layout, Plan, Result, Setting

__all__ = ["Field", "Layout", "Plan", "Result", "Setting", "commit_step", "lay_out_step"]
