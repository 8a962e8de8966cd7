"""The heads of the learned drafters. Each borrows the embedding and the output weight of its target."""

from .branches import Branches
from .dspark import DSpark
from .eagle import Eagle
from .head import DraftHead
from .mtp import MTP

DRAFTERS = ("mtp", "eagle", "dspark")

__all__ = ["DRAFTERS", "MTP", "Branches", "DSpark", "DraftHead", "Eagle"]
