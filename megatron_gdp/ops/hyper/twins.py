"""Each stage of the hyper-connections."""

from . import backward_reference, reference

pre = reference.pre_reference
post = reference.post_reference
head = reference.head_reference
total = reference.total_reference
overlaps = backward_reference.overlaps_reference
gates_backward = backward_reference.gates_backward_reference
streams_backward = backward_reference.streams_backward_reference
