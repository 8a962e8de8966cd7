"""Byte-for-byte comparison of nested tensors."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor inside tuples, lists, mappings and dataclasses, with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{name}[{index}]")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from named_tensors(getattr(value, field.name), f"{name}.{field.name}")


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_BITS[tensor.element_size()])


def _show(element: Tensor) -> str:
    size = element.element_size()
    return f"{element.item()!r} (0x{int(_bits(element)) % 256**size:0{2 * size}x})"


def _layout(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def difference(got: Tensor, expected: Tensor) -> str | None:
    """How a kernel's tensor differs from its reference's, or None. Zeros of different sign differ.

    Any NaN equals any NaN: IEEE 754 leaves its sign and payload open, and PyTorch's casts choose others than a GPU's.
    """
    if _layout(got) != _layout(expected):
        return f"kernel {_layout(got)}, reference {_layout(expected)}"
    differs = (_bits(got) != _bits(expected)) & ~(got.isnan() & expected.isnan())
    if not differs.any():
        return None
    first = differs.flatten().view(torch.uint8).argmax().cpu()
    index = tuple(map(int, torch.unravel_index(first, got.shape)))
    return (
        f"{int(differs.count_nonzero())} of {got.numel()} elements differ, first at {list(index)}: "
        f"kernel {_show(got[index])}, reference {_show(expected[index])}"
    )


def differences(got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    """One line for each tensor that differs, or that only one side has."""
    lines = [f"{name}: only the kernel has it" for name in got if name not in expected]
    for name, tensor in expected.items():
        if problem := difference(got[name], tensor) if name in got else "only the reference has it":
            lines.append(f"{name}: {problem}")
    return lines
