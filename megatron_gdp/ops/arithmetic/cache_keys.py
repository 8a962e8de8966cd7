"""A guard against a fault in Triton 3.6, whose cache key for a kernel depends on which others the process has run.

It counts a device function's constants only if that function was hashed before, so a new process would compile the same
kernel again. Here every device function is hashed first, as later releases do.
"""

from typing import Any

from triton.runtime.jit import DependenciesFinder

_add_callee = DependenciesFinder._update_hash


def _add_hashed_callee(finder: Any, function: Any) -> None:
    _ = function.cache_key
    _add_callee(finder, function)


DependenciesFinder._update_hash = _add_hashed_callee  # type: ignore[method-assign]
