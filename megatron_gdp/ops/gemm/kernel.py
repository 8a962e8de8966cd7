"""The GEMM kernel, for the forward and both gradients, and its launcher."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..arithmetic.launch import PROCESSORS, await_inputs, launch
from .tiles import GENERAL, Tile, tile_for

BAND = tl.constexpr(8)  # rows of tiles that advance together, so that they share operands in L2
ALIGNMENT = 16  # bytes, for descriptors and wide loads
STORE_BYTES = 32768  # of shared memory; a larger tile leaves in slices


@triton.jit
def _corner(
    index: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of tile `index`."""
    band_tiles = BAND * tl.cdiv(columns, COLUMNS)
    top = index // band_tiles * BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, BAND)
    within = index % band_tiles
    return (top + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def _block(
    matrix: tl.tensor, strides: tl.tuple, shape: tl.tuple, corner: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a block of a matrix, and which of them lie inside it."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    first = matrix + tl.cast(corner[0], tl.int64) * strides[0] + tl.cast(corner[1], tl.int64) * strides[1]
    offsets = row.to(tl.int64) * strides[0] + column.to(tl.int64) * strides[1]
    return first + offsets, (row < shape[0] - corner[0]) & (column < shape[1] - corner[1])


@triton.jit
def _load(
    matrix: tl.tensor,
    descriptor: tl.tensor_descriptor | None,
    strides: tl.tuple,
    shape: tl.tuple,
    corner: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """A block of a matrix, with zeros outside it."""
    if descriptor is None:
        pointers, inside = _block(matrix, strides, shape, corner, ROWS, COLUMNS)
        block = tl.load(pointers, inside, 0.0)
    elif TRANSPOSED:
        block = tl.trans(descriptor.load([corner[1], corner[0]]))
    else:
        block = descriptor.load([corner[0], corner[1]])
    return block


@triton.jit
def _slice(total: tl.tensor, INDEX: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """One of SLICES equal runs of columns. Halving like this moves nothing between threads."""
    for level in tl.static_range(1, 4):
        if SLICES >> level > 0:
            halves = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, total.shape[1] // 2)), (0, 2, 1)))
            total = halves[INDEX // (SLICES >> level) % 2]
    return total


@triton.jit(do_not_specialize=["rows", "depth"])
def gemm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor | None,
    addend: tl.tensor | None,
    a_descriptor: tl.tensor_descriptor | None,
    b_descriptor: tl.tensor_descriptor | None,
    out_descriptor: tl.tensor_descriptor | None,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    bias_stride: tl.tensor,
    addend_strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    ROW_MULTIPLE: tl.constexpr,
    DEPTH_MULTIPLE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    SWAP: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """out[rows, columns] <- (a[rows, depth] @ b[depth, columns] + bias) + addend."""
    # Either size may count tokens, so neither is specialised. This tells the compiler what wide loads need to know.
    rows = rows // ROW_MULTIPLE * ROW_MULTIPLE
    depth = depth // DEPTH_MULTIPLE * DEPTH_MULTIPLE
    program = tl.program_id(0)
    await_inputs()
    end = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS) if PERSISTENT else program + 1
    # Flattening lets the next tile's loads start before this tile's epilogue.
    for index in tl.range(program, end, tl.num_programs(0) if PERSISTENT else 1, flatten=PERSISTENT):
        row, column = _corner(index, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), tl.float32)
        for start in range(0, depth, DEPTH):
            a_block = _load(a, a_descriptor, a_strides, (rows, depth), (row, start), ROWS, DEPTH, A_TRANSPOSED)
            b_block = _load(b, b_descriptor, b_strides, (depth, columns), (start, column), DEPTH, COLUMNS, B_TRANSPOSED)
            if SWAP:
                total = tl.dot(tl.trans(b_block), tl.trans(a_block), total, input_precision="ieee")
            else:
                total = tl.dot(a_block, b_block, total, input_precision="ieee")
        if SWAP:
            total = tl.trans(total)
        WIDTH: tl.constexpr = COLUMNS // SLICES
        for part in tl.static_range(SLICES):
            # Adding zero makes every zero positive, however far the last block was padded.
            result = _slice(total, part, SLICES) + 0.0
            first = column + part * WIDTH
            if bias is not None:
                channel = first + tl.arange(0, WIDTH)
                result += tl.load(bias + channel.to(tl.int64) * bias_stride, channel < columns).to(tl.float32)[None, :]
            if addend is not None:
                pointers, inside = _block(addend, addend_strides, (rows, columns), (row, first), ROWS, WIDTH)
                result += tl.load(pointers, inside).to(tl.float32)
            if out_descriptor is None:
                pointers, inside = _block(out, out_strides, (rows, columns), (row, first), ROWS, WIDTH)
                tl.store(pointers, result.to(out.dtype.element_ty), inside)
            else:
                out_descriptor.store([row, first], result.to(out.dtype.element_ty))


@functools.cache
def _multiprocessors(device: int) -> int:
    # The interpreter gets few, so that its programs loop too.
    return torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 2


def _dense_axis(matrix: Tensor) -> int | None:
    """The axis along which the matrix lies in aligned runs, as descriptors and wide loads need."""
    shape, strides, unit = matrix.shape, matrix.stride(), ALIGNMENT // matrix.element_size()
    axis = 1 if strides[1] == 1 else 0
    run, step = shape[axis], strides[1 - axis]
    aligned = matrix.data_ptr() % ALIGNMENT == 0 and run % unit == 0 and step % unit == 0
    return axis if aligned and strides[axis] == 1 and 0 < run <= step and shape[1 - axis] > 0 else None


def _has_wide_rows(matrix: Tensor) -> bool:
    """Whether Triton, which notices only multiples of 16, can tell that the rows are aligned."""
    return matrix.stride(1) == 1 and matrix.stride(0) % 16 == 0 and matrix.data_ptr() % 16 == 0


def _describe(matrix: Tensor, block: list[int], axis: int | None) -> TensorDescriptor:
    order = 1 if axis == 1 else -1
    return TensorDescriptor(matrix, matrix.shape[::order], matrix.stride()[::order], block[::order])


def launch_gemm(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, addend: Tensor | None, tile: Tile | None = None
) -> None:
    """`tile` replaces the table's choice, for operands that have a choice."""
    (rows, depth), columns, device = a.shape, b.shape[1], a.get_device()
    a_axis, b_axis = _dense_axis(a), _dense_axis(b)
    if a_axis is None or b_axis is None or a.dtype == torch.float32:
        tile = GENERAL
    elif tile is None:
        tile = tile_for(rows, columns, _multiprocessors(device) if device >= 0 else PROCESSORS)
    # An addend takes the shared memory that a store by descriptor would.
    store_by_descriptor = tile.tma and tile.resident > 0 and addend is None and _dense_axis(out) == 1
    # Only in the usual layouts is a tile known to need no more shared memory than at the result's own width.
    usual = store_by_descriptor or (
        columns % 16 == 0 and all(t is None or (t.dtype == out.dtype and _has_wide_rows(t)) for t in (out, addend))
    )
    slices = max(1, tile.rows * tile.columns * (out.element_size() if usual else 4) // STORE_BYTES)
    descriptors: list[TensorDescriptor | None] = [None, None, None]
    if tile.tma:
        if device >= 0 and device == torch.cuda.current_device():
            # Encoding a descriptor needs a CUDA context, and autograd's thread may not have bound one yet.
            torch.cuda.set_device(device)
        descriptors[0] = _describe(a, [tile.rows, tile.depth], a_axis)
        descriptors[1] = _describe(b, [tile.depth, tile.columns], b_axis)
        if store_by_descriptor:
            descriptors[2] = _describe(out, [tile.rows, tile.columns // slices], 1)
    programs = tile.count(rows, columns)
    if tile.resident:
        programs = min(programs, tile.resident * _multiprocessors(device))
    unit = ALIGNMENT // a.element_size()
    launch(
        gemm_kernel,
        (programs,),
        *(a, b, out, bias, addend, *descriptors),
        *(a.stride(), b.stride(), out.stride()),
        0 if bias is None else bias.stride(0),
        (0, 0) if addend is None else addend.stride(),
        *(rows, columns, depth),
        ROW_MULTIPLE=unit if a_axis == 0 else 1,
        DEPTH_MULTIPLE=unit if a_axis == 1 or b_axis == 0 else 1,
        A_TRANSPOSED=a_axis == 0,
        B_TRANSPOSED=b_axis == 0,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        SLICES=slices,
        SWAP=tile.swap,
        PERSISTENT=tile.resident > 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
        early=True,
    )
