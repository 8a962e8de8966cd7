"""What kernels share whose warp groups have roles: layouts, products in flight, and the barriers between roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma


@gluon.constexpr_function
def result(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def wide(width: int, bits: int, warps: int) -> gl.BlockedLayout:
    """Whole rows, in pieces of 16 bytes."""
    lanes = min(32, width * bits // 128)
    return gl.BlockedLayout([1, 128 // bits], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.constexpr_function
def swizzled(width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, 2 * width), 16)


VECTOR = gl.constexpr(gl.NVMMASharedLayout(0, 32, rank=1))


@gluon.jit
def axes(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def afresh(x: gl.tensor) -> gl.tensor:
    """x, hidden from the compiler, which would else keep all that follows from it across a loop, and spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def wide_axes(tile: gl.shared_memory_descriptor) -> gl.tuple:
    return axes(tile.shape[0], tile.shape[1], wide(tile.shape[1], tile.dtype.primitive_bitwidth, gl.num_warps()))


@gluon.jit
def tiles(COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, dtype: gl.constexpr) -> gl.base_value:
    return gl.allocate_shared_memory(dtype, (COUNT, ROWS, WIDTH), swizzled(WIDTH))


@gluon.jit
def barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), 1)
    return made


@gluon.jit
def wait(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    """Turns use a ring of barriers in order. Those of the round before the first count as signalled."""
    later = turn + 2 * ring.shape[0]
    mbarrier.wait(ring.index(later % ring.shape[0]), later // ring.shape[0] & 1)


@gluon.jit
def publish() -> None:
    """Make what this role has stored visible to the tensor cores and the copy engine."""
    fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def release(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    """Signal a turn once all of this role's warps are through. Turn -1 is signalled already."""
    gl.thread_barrier()
    mbarrier.arrive(ring.index((turn + ring.shape[0]) % ring.shape[0]), pred=turn >= 0)


@gluon.jit
def signal(ring: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    fence_async_shared()
    release(ring, turn)


@gluon.jit
def across(vector: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def down(vector: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    return vector.load(gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def add_product(
    a: gl.base_value, b: gl.shared_memory_descriptor, total: gl.base_value, ADD: gl.constexpr = True
) -> gl.base_value:
    """Start total + a @ b, which `warpgroup_mma_wait` finishes."""
    if isinstance(a, gl.tensor):
        left = gl.convert_layout(a, gl.DotOperandLayout(0, result(b.shape[1]), 2), assert_trivial=True)
    else:
        left = a
    return warpgroup_mma(left, b, total, use_acc=ADD, is_async=True)


@gluon.jit
def product(a: gl.base_value, b: gl.shared_memory_descriptor) -> gl.base_value:
    ROWS: gl.constexpr = a.shape[0]
    COLUMNS: gl.constexpr = b.shape[1]
    return add_product(a, b, gl.zeros((ROWS, COLUMNS), gl.float32, result(COLUMNS)), False)
