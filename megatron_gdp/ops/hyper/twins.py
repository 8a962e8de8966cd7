"""Each kernel of the hyper-connections, paired with its reference."""

from ..arithmetic.backend import Twins
from .backward_reference import gates_backward_reference, overlaps_reference, streams_backward_reference
from .gates_backward import launch_gates_backward
from .head import launch_head
from .overlaps import launch_overlaps
from .post import launch_post, launch_total
from .pre import launch_pre
from .reference import head_reference, post_reference, pre_reference, total_reference
from .streams_backward import launch_streams_backward

pre = Twins(launch_pre, pre_reference)
post = Twins(launch_post, post_reference)
head = Twins(launch_head, head_reference)
total = Twins(launch_total, total_reference)
overlaps = Twins(launch_overlaps, overlaps_reference)
gates_backward = Twins(launch_gates_backward, gates_backward_reference)
streams_backward = Twins(launch_streams_backward, streams_backward_reference)
