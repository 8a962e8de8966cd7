"""Launches steps: padded to a bucket and replayed from its CUDA graph, or at their exact size."""

import gc

import torch

from ..models import GDPModel
from .buckets import Shape, bucket, plan_table
from .context import DynamicInferenceContext
from .pace import widths
from .settings import Extras
from .speculation import Speculation
from .step import DeviceStep, Results
from .transfer import upload


class GraphRunner:
    """A bucket is captured when a step first needs it. A CPU or a split model runs the padded steps as they are."""

    def __init__(
        self, model: GDPModel, context: DynamicInferenceContext, speculation: Speculation, max_rows: int, graphs: bool
    ) -> None:
        self._context, self._max_rows, self._padded = context, max_rows, graphs
        self._step = DeviceStep(model, context, speculation)
        self._widths = widths(context.max_step) if speculation.adaptive else []
        self._rests = speculation.adaptive and speculation.learned is not None
        self._graphs: dict[tuple[Shape, Extras, int], tuple[torch.cuda.CUDAGraph, Results]] = {}
        # One stream for every capture, since the allocator reuses memory only within a stream.
        captures = graphs and context.device.type == "cuda" and not model.is_split
        self._capture_stream = torch.cuda.Stream(context.device) if captures else None
        self._planned: tuple[list[tuple[int, int]], Shape] | None = None

    def drop_graphs(self) -> None:
        """They hold the addresses of the weights. Updates in place need nothing."""
        self._graphs = {}

    def launch(
        self, entries: list[tuple[int, int]], has_prefill: bool, extras: Extras = Extras.NONE, width: int | None = None
    ) -> Results:
        """Queue a step over (slot, rows) entries. The next launch overwrites its results."""
        context = self._context
        width = width or context.max_step
        shape = Shape(len(entries), sum(rows for _, rows in entries), has_prefill)
        if self._padded:
            shape = bucket(shape, width, context.max_requests, self._max_rows)
        if self._capture_stream is None:
            self._set_plan(entries, shape)
            return self._step(shape, extras, width)
        graph, results = self._graphs.get((shape, extras, width)) or self._capture_widths(shape, extras, width)
        self._set_plan(entries, shape)
        graph.replay()
        return results

    def _set_plan(self, entries: list[tuple[int, int]], shape: Shape) -> None:
        # Lengths live on the device, so the plan stays the same until a request joins or leaves.
        if self._planned != (entries, shape):
            self._planned = None
            upload(self._step.plan[: shape.entries], plan_table(entries, shape))
            self._planned = (entries, shape)

    def warm_up(self, shape: Shape, extras: Extras = Extras.NONE, width: int | None = None) -> None:
        """Compile and load a shape's kernels. A step of nothing but padding touches no slot."""
        self._set_plan([], shape)
        self._step(shape, extras, width or self._context.max_step)

    def _capture_widths(self, shape: Shape, extras: Extras, width: int) -> tuple[torch.cuda.CUDAGraph, Results]:
        """All at once, so that a change of the draft budget compiles nothing."""
        variants = [(extras & ~Extras.RESTING, other) for other in self._widths or [width]]
        if self._rests and not shape.has_prefill:
            variants.append((extras | Extras.RESTING, 1))
        for flags, other in variants:
            self._capture(shape if shape.has_prefill else shape._replace(rows=shape.entries * other), flags, other)
        return self._graphs[shape, extras, width]

    def _capture(self, shape: Shape, extras: Extras, width: int) -> None:
        self._set_plan([], shape)
        self._step.compile(shape, width)
        self.warm_up(shape, extras, width)
        # Graphs can share their memory in any order, because a step's results are copied out before the next starts.
        pool = next((graph.pool() for graph, _ in self._graphs.values()), None)
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting somebody's dead graph would spoil this capture
        try:
            # The outer context restores the caller's stream even if a drafter breaks the capture.
            with (
                torch.cuda.stream(self._capture_stream),
                torch.cuda.graph(graph, pool=pool, stream=self._capture_stream, capture_error_mode="thread_local"),
            ):
                results = self._step(shape, extras, width)
        finally:
            if collecting:
                gc.enable()
        self._graphs[shape, extras, width] = graph, results
