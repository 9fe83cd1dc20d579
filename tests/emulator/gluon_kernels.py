"""Kernels in Gluon, Triton's lower level, which can ask for im2col copies and specialised warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@gluon.jit
def gather_pixels(image, out, n, h, w, tap_h, tap_w, PIXELS: gl.constexpr, CHANNELS: gl.constexpr):
    """One im2col copy, read back through Triton's own idea of the swizzle."""
    tile = gl.allocate_shared_memory(image.dtype, [PIXELS, CHANNELS], image.layout)
    landed = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(landed, count=1)
    mbarrier.expect(landed, image.block_type.nbytes)
    tma.async_load_im2col(image, [n, h, w, 0], [tap_h.to(gl.int16), tap_w.to(gl.int16)], landed, tile)
    mbarrier.wait(landed, phase=0)
    mbarrier.invalidate(landed)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
    pixels = gl.arange(0, PIXELS, gl.SliceLayout(1, layout))
    channels = gl.arange(0, CHANNELS, gl.SliceLayout(0, layout))
    gl.store(out + pixels[:, None] * CHANNELS + channels[None, :], tile.load(layout))


@gluon.jit
def _produce(x, tile, full, empty, count):
    for turn in range(count):
        mbarrier.wait(empty, turn & 1 ^ 1)
        mbarrier.expect(full, x.block_type.nbytes)
        tma.async_load(x, [turn * x.block_type.shape[0], 0], full, tile)


@gluon.jit
def _consume(out, tile, full, empty, count):
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [16, 2], [4, 1], [1, 0])
    total = gl.zeros(tile.shape, gl.float32, layout)
    for turn in range(count):
        mbarrier.wait(full, turn & 1)
        total += tile.load(layout)
        mbarrier.arrive(empty)
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))
    gl.store(out + rows[:, None] * tile.shape[1] + columns[None, :], total)


@gluon.jit
def sum_tiles(x, out, count):
    """One warp fetches tiles, and four others add them up."""
    tile = gl.allocate_shared_memory(x.dtype, x.block_type.shape, x.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=1)
    gl.warp_specialize(
        [(_consume, (out, tile, full, empty, count)), (_produce, (x, tile, full, empty, count))], [1], [24]
    )
