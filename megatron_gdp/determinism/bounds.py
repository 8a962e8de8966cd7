"""Watch the addresses that interpreted kernels touch. This sees a stray load even if its value is thrown away."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from .compare import named_tensors


@contextmanager
def stray_accesses(known: Mapping[int, range]) -> Iterator[set[str]]:
    """A line for each kernel that leaves its tensors' storages. `known` has the bytes allowed in some, by address."""
    found: set[str] = set()
    name, edges = "", np.empty(0, np.uint64)
    start, load, store = (
        GridExecutor.__call__,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )

    def on_start(executor: Any, *args: Any, **options: Any) -> Any:
        nonlocal name, edges
        storages = [tensor.untyped_storage() for _, tensor in named_tensors((args, options), "")]
        spans = {each.data_ptr(): range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}
        edges = np.array(sorted(edge for span in {**spans, **known}.values() for edge in (span.start, span.stop)), "u8")
        name = executor.fn.__name__
        return start(executor, *args, **options)

    def watch(verb: str, pointers: Any, mask: Any) -> None:
        # A descriptor's mask is a bare array.
        active = np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)
        if (np.searchsorted(edges, pointers.data[active], side="right") % 2 == 0).any():
            found.add(f"{name} {verb} outside its tensors")

    def on_load(builder: Any, pointers: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        watch("loads", pointers, mask)
        return load(builder, pointers, mask, *rest, **options)

    def on_store(builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        watch("stores", pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    with (
        patch.object(GridExecutor, "__call__", on_start),
        patch.multiple(InterpreterBuilder, create_masked_load=on_load, create_masked_store=on_store),
    ):
        yield found
