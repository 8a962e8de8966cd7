"""The projection kernel for Hopper, and its launcher.

A step of few rows is bound by reading the weights, and each kernel waits for the one before. So a program fetches its
weights before that wait, which Gluon can express and Triton's own pipelining cannot. It computes the transposed
product, since wgmma takes as few as 8 columns but always 64 rows.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra import cuda

from ..arithmetic import device
from ..arithmetic.launch import launch
from ..hyper import InputNorm
from .tiles import Release, Tile

WARPS = gl.constexpr(4)
PRODUCT_ROWS = gl.constexpr(64)
SLAB = gl.constexpr(64)  # channels; shared memory holds a matrix as slabs of this width, one after another
GROUP = gl.constexpr(8)  # columns; a thread's results lie this far apart, so gates and values alternate in such groups
SLABS = gl.constexpr(gl.NVMMASharedLayout(128, 16))
AT_START, AFTER_WAIT = gl.constexpr(Release.AT_START.value), gl.constexpr(Release.AFTER_WAIT.value)
ROW_TO_A_WARP = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [WARPS, 1], [1, 0]))


@gluon.jit
def _ring(
    dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, READ: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Room for COUNT slabs of HEIGHT rows.

    A product reads READ rows however few a slab has. It runs on into the next slabs, or into spare room at the end, and
    what comes of those rows is dropped.
    """
    room = gl.allocate_shared_memory(dtype, [((COUNT - 1) * HEIGHT + READ + GROUP - 1) // GROUP, GROUP, SLAB], SLABS)
    return room._reinterpret(dtype, [COUNT, HEIGHT, SLAB], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _arrivals(STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    arrivals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(arrivals.index(stage), count=1)
    return arrivals


@gluon.jit
def _request(
    matrix: tma.tensor_descriptor,
    ring: gl.shared_memory_descriptor,
    arrivals: gl.shared_memory_descriptor,
    first: gl.tensor,
    chunk: gl.tensor,
    CHUNKS: gl.constexpr,
) -> None:
    """Start to copy a chunk of slabs into its stage of the ring, if there is such a chunk."""
    SHAPE: gl.constexpr = matrix.block_type.shape
    stage = chunk % arrivals.shape[0]
    target = ring.index(stage * SHAPE[0])._reinterpret(matrix.dtype, SHAPE, matrix.layout)
    corner = (chunk * SHAPE[0], first, 0, 0, 0)[: len(SHAPE)]
    mbarrier.expect(arrivals.index(stage), matrix.block_type.nbytes, chunk < CHUNKS)
    tma.async_copy_global_to_shared(matrix, corner, arrivals.index(stage), target, chunk < CHUNKS)


@gluon.jit
def _normed(
    x: gl.tensor, gain: gl.tensor, eps: gl.tensor, rows: gl.tensor, ROWS: gl.constexpr, DEPTH: gl.constexpr
) -> gl.tensor:
    """As slabs, one below another."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, ROW_TO_A_WARP))[:, None]
    channel = gl.arange(0, gain.shape[1], gl.SliceLayout(0, ROW_TO_A_WARP))[None, :]
    values = gl.load(x + row * DEPTH + channel, (row < rows) & (channel < DEPTH), 0.0).to(gl.float32)
    squares = gl.convert_layout(device.row_sum(values * values), gl.SliceLayout(1, ROW_TO_A_WARP))
    normed = (values * device.rsqrt(squares[:, None] * (1.0 / DEPTH) + eps) * gain).to(x.dtype.element_ty)
    COUNT: gl.constexpr = gain.shape[1] // SLAB
    return gl.reshape(gl.permute(gl.reshape(normed, (ROWS, COUNT, SLAB)), (1, 0, 2)), (COUNT * ROWS, SLAB))


@gluon.jit
def _places(
    like: gl.tensor, corner: gl.tuple, shape: gl.tuple, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Where the elements of a transposed block lie in a contiguous matrix, and which of them exist."""
    column = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    row = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    inside = (row < ROWS) & (corner[0] + row < shape[0]) & (column < COLUMNS) & (corner[1] + column < shape[1])
    return (corner[0] + row) * shape[1] + corner[1] + column, inside


@gluon.jit(do_not_specialize=["rows", "release", "window"])
def projection_kernel(
    x: gl.tensor,
    norm_weight: gl.tensor | None,
    residual: gl.tensor | None,
    out: gl.tensor,
    x_slabs: tma.tensor_descriptor | None,
    weight_slabs: tma.tensor_descriptor,
    rows: gl.tensor,
    columns: gl.tensor,
    eps: gl.tensor,
    release: gl.tensor,
    window: gl.tensor,
    DEPTH: gl.constexpr,
    ROWS: gl.constexpr,
    WEIGHT_STAGES: gl.constexpr,
    INPUT_STAGES: gl.constexpr,
    ZERO_CENTERED: gl.constexpr,
) -> None:
    """out[rows, columns] from x[rows, DEPTH]. A block of `weight_slabs` is [slabs, groups, halves, GROUP, SLAB]."""
    dtype: gl.constexpr = weight_slabs.dtype
    STEP: gl.constexpr = weight_slabs.block_type.shape[0]
    HALVES: gl.constexpr = weight_slabs.block_type.shape[2]
    OWN: gl.constexpr = weight_slabs.block_type.shape[1] * GROUP
    CHUNKS: gl.constexpr = (DEPTH // SLAB + STEP - 1) // STEP
    column, row = gl.program_id(0) * OWN, gl.program_id(1) * ROWS
    if release == AT_START:
        cuda.gdc_launch_dependents()
    WIDTH: gl.constexpr = max(ROWS, GROUP)
    weights = _ring(dtype, WEIGHT_STAGES * STEP, HALVES * OWN, PRODUCT_ROWS)
    inputs = _ring(dtype, INPUT_STAGES * STEP, ROWS, WIDTH)
    weights_in = _arrivals(WEIGHT_STAGES)
    if norm_weight is None:
        inputs_in = _arrivals(INPUT_STAGES)
    hopper.fence_async_shared()
    for chunk in gl.static_range(WEIGHT_STAGES):
        if chunk >= window:
            mbarrier.wait(weights_in.index(chunk - window), 0)
        _request(weight_slabs, weights, weights_in, column // GROUP, chunk, CHUNKS)
    if norm_weight is not None:
        channel = gl.arange(0, INPUT_STAGES * STEP * SLAB, gl.SliceLayout(0, ROW_TO_A_WARP))[None, :]
        gain = gl.load(norm_weight + channel, channel < DEPTH, 0.0).to(gl.float32)
        if ZERO_CENTERED:
            gain += 1.0

    cuda.gdc_wait()
    if release == AFTER_WAIT:
        cuda.gdc_launch_dependents()
    if norm_weight is None:
        for chunk in gl.static_range(INPUT_STAGES):
            _request(x_slabs, inputs, inputs_in, row, chunk, CHUNKS)
    else:
        normed = _normed(x + row * DEPTH, gain, eps, rows - row, ROWS, DEPTH)
        inputs._reinterpret(dtype, normed.shape, SLABS).store(normed)
        hopper.fence_async_shared()
        gl.thread_barrier()
    zeros = gl.zeros([PRODUCT_ROWS, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, WIDTH, 16]))
    places, inside = _places(zeros, (row, column), (rows, columns), ROWS, OWN)
    if residual is not None:
        addend = gl.load(residual + places, inside)

    total = hopper.warpgroup_mma_init(zeros)
    for chunk in range(CHUNKS):
        mbarrier.wait(weights_in.index(chunk % WEIGHT_STAGES), chunk // WEIGHT_STAGES % 2)
        if norm_weight is None:
            mbarrier.wait(inputs_in.index(chunk % INPUT_STAGES), chunk // INPUT_STAGES % 2)
        for slab in gl.static_range(STEP):
            left = weights.index(chunk % WEIGHT_STAGES * STEP + slab)._reinterpret(dtype, [PRODUCT_ROWS, SLAB], SLABS)
            right = inputs.index(chunk % INPUT_STAGES * STEP + slab)._reinterpret(dtype, [WIDTH, SLAB], SLABS)
            total = hopper.warpgroup_mma(left, right.permute((1, 0)), total, is_async=True)
        if WEIGHT_STAGES < CHUNKS or INPUT_STAGES < CHUNKS:
            # Refill the stages of the chunk before, once every warp has finished with it.
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(STEP, (total,)))
            if chunk > 0:
                gl.thread_barrier()
                if WEIGHT_STAGES < CHUNKS:
                    _request(weight_slabs, weights, weights_in, column // GROUP, chunk - 1 + WEIGHT_STAGES, CHUNKS)
                if INPUT_STAGES < CHUNKS:
                    _request(x_slabs, inputs, inputs_in, row, chunk - 1 + INPUT_STAGES, CHUNKS)
    result = hopper.warpgroup_mma_wait(0, (total,)) + 0.0  # as in the GEMM, every zero is positive
    cuda.gdc_launch_dependents()  # only the first call counts
    weights._keep_alive()
    inputs._keep_alive()

    if HALVES == 2:
        groups = gl.reshape(result.to(dtype).to(gl.float32), (WARPS, 2, GROUP, WIDTH))
        gates, values = gl.split(gl.reshape(gl.permute(groups, (0, 2, 3, 1)), (WARPS * GROUP, WIDTH, 2)))
        result = device.silu(gates) * values
        places, inside = _places(result, (row, column), (rows, columns), ROWS, OWN)
    if residual is not None:
        result += addend.to(gl.float32)
    gl.store(out + places, result.to(dtype), inside)


def _describe(matrix: Tensor, sizes: list[int], strides: list[int], block: list[int], slabs: int) -> TensorDescriptor:
    """As [slabs, ..., SLAB], with the rows in the axes between."""
    layout, slab = gl.NVMMASharedLayout(128, 16, 2 + len(sizes)), SLAB.value
    shape = [matrix.shape[1] // slab, *sizes, slab]
    return TensorDescriptor(matrix, shape, [slab, *strides, 1], [slabs, *block, slab], layout)


def launch_projection(
    x: Tensor, weight: Tensor, norm: InputNorm | None, gated: bool, residual: Tensor | None, tile: Tile
) -> Tensor:
    """All tensors are contiguous, and small enough for 32-bit offsets."""
    (rows, depth), halves, group = x.shape, 1 + gated, GROUP.value
    columns = len(weight) // halves
    # A core may read what lies two kernels back before its own wait. No core follows a residual sum.
    release = max(tile.release, Release.AFTER_WAIT) if residual is None else tile.release
    out, chunks, slabs = x.new_empty(rows, columns), -(-depth // tile.depth), tile.depth // SLAB.value
    strides, block = [group * depth, columns * depth, depth], [tile.columns // halves // group, halves, group]
    launch(
        projection_kernel,
        (-(-len(weight) // tile.columns), -(-rows // tile.rows)),
        *(x, None if norm is None else norm.weight, residual, out),
        _describe(x, [rows], [depth], [tile.rows], slabs) if norm is None else None,
        _describe(weight, [columns // group, halves, group], strides, block, slabs),
        *(rows, columns, 0.0 if norm is None else float(norm.eps), release.value, tile.window),
        DEPTH=depth,
        ROWS=tile.rows,
        WEIGHT_STAGES=min(tile.weight_stages, chunks),
        INPUT_STAGES=min(tile.input_stages, chunks) if norm is None else triton.next_power_of_2(chunks),
        ZERO_CENTERED=norm is not None and norm.zero_centered,
        num_warps=WARPS.value,
        # Outside a graph the host is the limit, and the kernel before may be anybody's update of the weight.
        early=x.is_cuda and torch.cuda.is_current_stream_capturing(),
    )
    return out
