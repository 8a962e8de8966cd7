"""The bookkeeping around a learned drafter's passes. Every table is the engine's own, and is trusted."""

from ..arithmetic.backend import Twins
from . import follow_kernel, join_kernel, reference, share_kernel, store_kernels, tree_kernel
from .tables import Ahead, Following, Frontier, Store, Tree

follow_step = Twins(follow_kernel.follow_step, reference.follow_step)
grow_tree = Twins(tree_kernel.grow_tree, reference.grow_tree)
join_normed = Twins(join_kernel.join_normed, reference.join_normed)
keep_drafts = Twins(store_kernels.keep_drafts, reference.keep_drafts)
recall_drafts = Twins(store_kernels.recall_drafts, reference.recall_drafts)
share_rows = Twins(share_kernel.share_rows, reference.share_rows)

__all__ = [
    "Ahead",
    "Following",
    "Frontier",
    "Store",
    "Tree",
    "follow_step",
    "grow_tree",
    "join_normed",
    "keep_drafts",
    "recall_drafts",
    "share_rows",
]
