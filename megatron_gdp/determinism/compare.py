"""Byte-for-byte comparison of nested tensors."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

type Sides = tuple[str, str]

KERNEL_AND_REFERENCE = ("kernel", "reference")
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DIGEST_PIECE = 1 << 24
_ODD = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F)


def _children(value: Any) -> Iterator[tuple[Any, str, Any]]:
    """The key of each item, the expression that selects it, and the item."""
    if isinstance(value, tuple | list):
        yield from ((index, f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, Mapping):
        yield from ((key, f"[{key!r}]", item) for key, item in value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((field.name, f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value))


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor inside tuples, lists, mappings and dataclasses, with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield name, value
    for _, selector, item in _children(value):
        yield from named_tensors(item, name + selector)


def map_tensors(change: Callable[[str, Tensor], Tensor], value: Any, name: str) -> Any:
    """`value` with each of its named tensors replaced by `change(name, tensor)`."""
    if isinstance(value, Tensor):
        return change(name, value)
    if not any(named_tensors(value, name)):
        return value
    items = {key: map_tensors(change, item, name + selector) for key, selector, item in _children(value)}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(items.values())
    if isinstance(value, Mapping):
        return items
    value = copy.copy(value)
    for key, item in items.items():
        object.__setattr__(value, key, item)
    return value


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_BITS[tensor.element_size()])


def _show(element: Tensor) -> str:
    size = element.element_size()
    return f"{element.item()!r} (0x{int(bits_of(element)) % 256**size:0{2 * size}x})"


def _layout(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _distance(got: Tensor, expected: Tensor) -> str:
    if not got.is_floating_point() or got.isnan() or expected.isnan():
        return ""
    sign = 1 << (8 * got.element_size() - 1)
    first, second = (bits if bits >= 0 else -(bits + sign) for bits in (int(bits_of(got)), int(bits_of(expected))))
    ulps = abs(first - second)
    return f", {ulps} ulp{'s' * (ulps != 1)} apart"


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _differing(got: Tensor, expected: Tensor) -> Tensor:
    differs = bits_of(got) != bits_of(expected)
    return differs & ~(got.isnan() & expected.isnan()) if got.is_floating_point() else differs


def _on_host(scalars: list[Tensor]) -> list[Any]:
    """In one transfer, since each waits for this process's turn on a GPU that others use too."""
    device = next((scalar.device for scalar in scalars if scalar.is_cuda), "cpu")
    return torch.stack([scalar.to(device) for scalar in scalars]).tolist() if scalars else []


def difference(got: Tensor, expected: Tensor, sides: Sides = KERNEL_AND_REFERENCE) -> str | None:
    """How a kernel's tensor differs from its reference's, or None. Zeros of different sign differ.

    Any NaN equals any NaN: IEEE 754 leaves its sign and payload open, and PyTorch's casts choose others than a GPU's.
    """
    if _layout(got) != _layout(expected):
        return f"{sides[0]} {_layout(got)}, {sides[1]} {_layout(expected)}"
    got, expected = _real(got), _real(expected)
    if not (differs := _differing(got, expected)).any():
        return None
    first = differs.flatten().view(torch.uint8).argmax().cpu()
    index = tuple(map(int, torch.unravel_index(first, got.shape)))
    return (
        f"{int(differs.count_nonzero())} of {got.numel()} elements differ, first at {list(index)}: "
        f"{sides[0]} {_show(got[index])}, {sides[1]} {_show(expected[index])}{_distance(got[index], expected[index])}"
    )


def differences(
    got: Mapping[str, Tensor], expected: Mapping[str, Tensor], sides: Sides = KERNEL_AND_REFERENCE
) -> list[str]:
    """One line for each tensor that differs, or that only one side has."""
    lines = [f"{name}: only the {sides[0]} has it" for name in got if name not in expected]
    alike = [name for name, tensor in expected.items() if name in got and _layout(got[name]) == _layout(tensor)]
    differ = _on_host([_differing(_real(got[name]), _real(expected[name])).any() for name in alike])
    equal = {name for name, differs in zip(alike, differ, strict=True) if not differs}
    for name, tensor in expected.items():
        if name not in equal:
            problem = difference(got[name], tensor, sides) if name in got else f"only the {sides[1]} has it"
            lines.append(f"{name}: {problem}")
    return lines


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _mixed_sum(tensor: Tensor) -> Tensor:
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for number, piece in enumerate(tensor.detach().flatten().split(_DIGEST_PIECE)):
        words = torch.arange(len(piece), device=tensor.device).add_(number * _DIGEST_PIECE + 1).mul_(_ODD[0])
        words += bits_of(piece).long().masked_fill(piece.isnan(), -1)
        for odd in _ODD[1:]:
            words.mul_(odd).bitwise_xor_(words >> 32 & 0xFFFFFFFF)
        total += words.sum()
    return total


def digests(tensors: Collection[Tensor]) -> list[str]:
    """Equal, on any device, for tensors without a `difference`. The elements are mixed and summed where they lie."""
    pairs = zip(tensors, _on_host(list(map(_mixed_sum, tensors))), strict=True)
    return [short_hash(f"{tensor.dtype} {list(tensor.shape)} {total}") for tensor, total in pairs]


def digest(tensor: Tensor) -> str:
    return digests([tensor])[0]
