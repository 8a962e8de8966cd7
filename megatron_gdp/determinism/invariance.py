"""Run a case again under other conditions. Each function returns how the bits then differ from the first run's."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops.batch import Column
from .bounds import stray_accesses
from .compare import bits_of, map_tensors, named_tensors
from .entry import Batching
from .trial import Trial, storage_bytes

GUARD_BYTES = 1 << 16
NAN_BYTE = 0xFF  # repeated, NaN in every float format
HUGE_BYTE = 0x7B  # and a huge finite value, which unlike NaN wins a comparison
LOAD_ELEMENTS = 1 << 25
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


def settings(trial: Trial) -> list[str]:
    problems = []
    for setting in trial.entry.settings_for(trial.case):
        trial.reset()
        try:
            with setting.force(), trial.poisoned():
                got = trial.run()
        except Exception as error:
            error.add_note(f"with the launch setting {setting.name}")
            raise
        problems += trial.changes(f"with {setting.name}", got)
    return problems


def _regroupings(count: int) -> Iterator[tuple[str, Tensor]]:
    everything = torch.arange(count)
    if count > 1:
        yield "in reverse order", everything.flip(0)
        yield "with the last alone", everything[-1:]
    if count > 3:
        yield "with every other one", everything[1::2]


def _within(name: str, names: Sequence[str]) -> bool:
    return any(re.match(rf"{re.escape(outer)}($|[\[.])", name) for outer in names)


def _take(tensor: Tensor, axis: int, index: Tensor, parts: int) -> Tensor:
    """Some of the equal parts of an axis: a token may have several rows."""
    split = tensor.detach().unflatten(axis, (parts, tensor.shape[axis] // parts))
    return split.index_select(axis, index.to(tensor.device)).flatten(axis, axis + 1)


def _regrouped(trial: Trial, batching: Batching, how: str, chosen: Tensor, count: int) -> list[str]:
    """Run the `chosen` sequences, moved to the front of their own tensors so that strides and alignment stay."""
    trial.reset()
    rows, total = chosen, count
    if batching.segments:
        table = trial.tensors[batching.segments].cpu()
        table, total = table[chosen], int(table[:, Column.COUNT].sum())
        starts, counts = table[:, Column.START], table[:, Column.COUNT]
        rows = torch.cat([torch.arange(start, start + size) for start, size in zip(starts, counts, strict=True)])
        starts.copy_(counts.cumsum(0) - counts)
        if batching.sequences:
            table[:, Column.SLOT] = torch.arange(len(table))

    def pick(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: _take(tensor, batching.axes.get(name, 0), index, parts)
            for names, index, parts in ((batching.rows, rows, total), (batching.sequences, chosen, count))
            for name, tensor in tensors.items()
            if _within(name, names)
        }

    def move(name: str, tensor: Tensor) -> Tensor:
        if name not in moved:
            return tensor
        axis = batching.axes.get(name, 0)
        front = tensor.detach().narrow(axis, 0, moved[name].shape[axis])
        # A launcher may rely on a tensor that was dense being so still.
        dense = tensor.is_contiguous() and not front.is_contiguous()
        return (moved[name] if dense else front.copy_(moved[name])).requires_grad_(tensor.requires_grad)

    moved, expected = pick(trial.tensors), pick(trial.first)
    if not expected:
        raise ValueError(f"the entry's Batching names {batching.rows}; the tensors are {', '.join(trial.first)}")
    if batching.segments:
        moved[batching.segments] = table.to(trial.device)
    if len(chosen) == count:
        expected |= {name: tensor for name, tensor in trial.first.items() if _within(name, batching.state)}
    arguments = map_tensors(move, trial.arguments, "arguments")
    with trial.poisoned():
        got = trial.call(trial.entry.run, batching.rebuild(*arguments) if batching.rebuild else arguments)
    return trial.changes(how, {name: got[name] for name in expected}, expected)


def batch(trial: Trial) -> list[str]:
    """A sequence gives the same bits in other rows, among other neighbours and alone."""
    if (batching := trial.case.batch or trial.entry.batch) is None:
        raise ValueError(f"entry {trial.entry.name!r} has batch=None; expected a Batching")
    counted = batching.segments or next((name for name in trial.tensors if _within(name, batching.rows)), None)
    if counted not in trial.tensors:
        raise ValueError(f"the entry's Batching names no argument; the tensors are {', '.join(trial.tensors)}")
    count = trial.tensors[counted].shape[batching.axes.get(counted, 0)]
    return [
        problem for how, chosen in _regroupings(count) for problem in _regrouped(trial, batching, how, chosen, count)
    ]


class _HugeAllocations(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _ALLOCATORS and not result.is_meta:
            storage_bytes(result).fill_(HUGE_BYTE)
        return result


def _elements(tensor: Tensor) -> Tensor:
    """Its bits, with each element that it broadcasts only once."""
    return bits_of(tensor)[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def poison(trial: Trial) -> list[str]:
    """Around and between the arguments' elements lies NaN, and new tensors hold other rubbish than in the first run."""
    trial.reset()
    buffers: dict[int, tuple[str, Tensor]] = {}

    def guard(name: str, tensor: Tensor) -> Tensor:
        memory = tensor.untyped_storage()
        if memory.data_ptr() not in buffers:
            size = memory.nbytes() + 2 * GUARD_BYTES
            buffers[memory.data_ptr()] = name, tensor.new_full((size,), NAN_BYTE, dtype=torch.uint8)
        offset = GUARD_BYTES // tensor.element_size() + tensor.storage_offset()
        placed = tensor.new_empty(0)
        placed.set_(buffers[memory.data_ptr()][1].untyped_storage(), offset, tensor.shape, tensor.stride())
        _elements(placed).copy_(_elements(tensor))
        return placed.requires_grad_(tensor.requires_grad)

    arguments = map_tensors(guard, trial.arguments, "arguments")
    inner = {
        buffer.data_ptr(): range(buffer.data_ptr() + GUARD_BYTES, buffer.data_ptr() + len(buffer) - GUARD_BYTES)
        for _, buffer in buffers.values()
    }
    with _HugeAllocations(), stray_accesses(inner) as strays:
        result = trial.entry.run(*arguments)
    got = dict([*named_tensors(arguments, "arguments"), *named_tensors(result, "result")])
    problems = sorted(strays) + trial.changes("with poisoned buffers", got, {name: trial.first[name] for name in got})
    for _, tensor in named_tensors(arguments, "arguments"):
        _elements(tensor).fill_(-1)  # every byte NAN_BYTE
    return problems + [f"it wrote outside {name}" for name, buffer in buffers.values() if (buffer != NAN_BYTE).any()]


def load(trial: Trial) -> list[str]:
    """A second stream competes for the multiprocessors and the memory, which changes the order of the programs."""
    ballast, other = torch.ones(LOAD_ELEMENTS, device=trial.device), torch.cuda.Stream()
    for share in (1, 2, 8):
        trial.reset()
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            for _ in range(16 * share):
                ballast[: LOAD_ELEMENTS // share].sin_()
        got = trial.run()
        torch.cuda.synchronize()
        if problems := trial.changes("beside a busy stream", got):
            return problems
    return []


def graph(trial: Trial) -> list[str]:
    trial.reset()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        got = trial.run()
    for replay in (1, 2):
        trial.reset()
        captured.replay()
        if problems := trial.changes(f"in replay {replay} of a CUDA graph", got):
            return problems
    return []


CHECKS: dict[str, Callable[[Trial], list[str]]] = {
    check.__name__: check for check in (settings, batch, poison, load, graph)
}
