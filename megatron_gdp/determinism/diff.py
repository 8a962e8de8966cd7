"""Run a module along two paths, and find the first layer and op whose bits differ."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import ops
from .compare import Sides, difference, named_tensors

OUTPUT = ""  # in place of an op, for what a layer returns
_OUR_OPS = {op.__code__ for op in vars(ops).values() if isinstance(op, FunctionType)}


@dataclass(frozen=True)
class Call:
    """One call of the module. `rows` picks, along the comparison's axis, the part that the other path computes too."""

    arguments: tuple[Any, ...]
    rows: slice = slice(None)
    keywords: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """Two lists of calls whose picked rows, joined along `axis`, should be the same.

    A tensor inside is compared if it is a float and is as long along `axis` as the call's first tensor.
    """

    module: nn.Module
    first: Iterable[Call]
    second: Iterable[Call]
    axis: int = 0
    names: Sides = ("first path", "second path")
    function: Callable[..., Any] | None = None  # what to call in place of the module

    @classmethod
    def alone_and_batched(cls, module: nn.Module, *batch: Tensor) -> "Comparison":
        """Each row of the `batch` tensors by itself, against all at once."""
        alone = [Call(tuple(tensor[row : row + 1] for tensor in batch)) for row in range(len(batch[0]))]
        return cls(module, alone, [Call(batch)], names=("alone", "batched"))


@dataclass(frozen=True)
class Finding:
    """`layer` is None if every layer gave the same bits, and `op` is None if no op could be singled out."""

    compared: int  # outputs of layers
    skipped: int  # those that the two paths do not share in one shape
    layer: str | None = None
    op: str | None = None
    difference: str | None = None

    def __str__(self) -> str:
        skipped = f" NOT CHECKED: {self.skipped} more, which the paths do not share." if self.skipped else ""
        if self.layer is None:
            return f"All {self.compared} layer outputs have the same bits.{skipped}"
        op = f"op {self.op}" if self.op else "its output (no op inside could be singled out)"
        return f"The first difference is in layer {self.layer or '(the module itself)'}, {op}: {self.difference}"


class _Point(NamedTuple):
    layer: str
    op: str
    earlier: int  # calls of this op in this layer, or of the layer, in the same call of the module
    part: str  # of a result with several tensors


class _Trace(TorchFunctionMode):
    """Keeps what each layer and each op returns. Our own ops count as one, whatever they call."""

    def __init__(self, comparison: Comparison, calls: Iterable[Call]) -> None:
        super().__init__()
        self.pieces: dict[_Point, list[Tensor]] = defaultdict(list)
        self.counts: Counter[tuple[str, str]] = Counter()  # in the last call
        self._axis, self._layers, self._hidden = comparison.axis, [""], 0
        for call in calls:
            tensors = [tensor for _, tensor in named_tensors((call.arguments, call.keywords), "")]
            if not tensors or tensors[0].dim() <= self._axis:
                raise ValueError(f"axis is {self._axis}; expected an axis of each call's first tensor")
            self._length, self._rows = tensors[0].shape[self._axis], call.rows
            self.counts.clear()
            with self._watching(comparison.module):
                result = (comparison.function or comparison.module)(*call.arguments, **call.keywords)
            self._keep(OUTPUT, result)

    @contextmanager
    def _watching(self, module: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for name, layer in list(module.named_modules())[1:]:
                stack.enter_context(layer.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(layer.register_forward_hook(self._leave))
            # A profiler sees our ops under whichever name a layer imported them.
            stack.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._profile)
            with self:
                yield

    def _enter(self, name: str, *_: Any) -> None:
        self._layers.append(name)

    def _leave(self, layer: nn.Module, arguments: Any, result: Any) -> None:
        self._keep(OUTPUT, result)
        self._layers.pop()

    def _profile(self, frame: FrameType, event: str, result: Any) -> None:
        if event in ("call", "return") and frame.f_code in _OUR_OPS:
            self._hidden += 1 if event == "call" else -1
            if event == "return":
                self._keep(f"megatron_gdp.ops.{frame.f_code.co_name}", result)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if "empty" not in (name := getattr(function, "__name__", "op")):
            self._keep(f"torch.{name.strip('_')}", result)
        return result

    def _keep(self, op: str, result: Any) -> None:
        if self._hidden:
            return
        self._hidden += 1
        key = self._layers[-1], op
        for part, tensor in named_tensors(result, ""):
            if tensor.is_floating_point() and tensor.shape[self._axis : self._axis + 1] == (self._length,):
                piece = tensor.detach()[(slice(None),) * self._axis + (self._rows,)]
                self.pieces[_Point(*key, self.counts[key], part)].append(piece.to("cpu", copy=True))
        self.counts[key] += 1
        self._hidden -= 1

    def joined(self, point: _Point) -> Tensor | None:
        pieces = self.pieces.get(point, [])
        shapes = {piece.shape[: self._axis] + piece.shape[self._axis + 1 :] for piece in pieces}
        return torch.cat(pieces, self._axis) if len(shapes) == 1 else None


def first_difference(comparison: Comparison) -> Finding:
    """The first layer output that differs, traced back to the first op that differs in that layer or around it."""
    if comparison.axis < 0:
        raise ValueError(f"axis is {comparison.axis}; expected 0 or more")
    first, second = _Trace(comparison, comparison.first), _Trace(comparison, comparison.second)
    suspects: list[tuple[_Point, str]] = []
    compared, skipped = 0, sum(point.op == OUTPUT and point not in first.pieces for point in second.pieces)
    for point in first.pieces:
        ours, theirs = first.joined(point), second.joined(point)
        # Where the paths call something a different number of times, the calls cannot be paired.
        if (
            ours is None
            or theirs is None
            or ours.shape != theirs.shape
            or first.counts[point[:2]] != second.counts[point[:2]]
        ):
            skipped += point.op == OUTPUT
            continue
        compared += point.op == OUTPUT
        if not (how := difference(ours, theirs, comparison.names)):
            continue
        if point.op != OUTPUT:
            suspects.append((point, how))
            continue
        around = (each for each in suspects if f".{point.layer}.".startswith(f".{each[0].layer}".rstrip(".") + "."))
        culprit, how = next(around, (point, how))
        return Finding(compared, skipped, culprit.layer, culprit.op or None, how)
    if not compared:
        raise ValueError(
            f"the paths share no float output whose picked rows join to one shape on axis {comparison.axis}"
        )
    return Finding(compared, skipped)
