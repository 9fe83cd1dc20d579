"""Kernels in Gluon, Triton's lower level, which can ask for an im2col copy."""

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
