"""ATen's resizing and grids."""

from collections.abc import Sequence

from convgen.errors import SpecError
from convgen.frontends.importing import resampling
from convgen.frontends.importing.values import Value
from convgen.frontends.torch.call import Call, converts, each_rank
from convgen.frontends.torch.symbols import without_guards
from convgen.ir.open_extents import typical

Sizes = Sequence[int]


@converts(each_rank("upsample_nearest{}d.vec", "_upsample_nearest_exact{}d.vec"), symbolic=True)
def _nearest(call: Call, x: Value, sizes: Sizes | None, scales: Sequence[float] | None) -> Value:
    mode = "nearest-exact" if "exact" in call.op else "nearest"
    positions = "pytorch_cpu" if mode == "nearest-exact" and _takes_general_cpu_kernel(call) else "pytorch"
    return resampling.upsample(
        call.writer, x, mode, call.shape[2:], _scales(call, x, scales, (1, 2)), positions=positions
    )


def _takes_general_cpu_kernel(call: Call) -> bool:
    """ATen's other CPU kernel, for channels-last inputs and small pictures, rounds as CUDA's does."""
    x = call.traced[0]
    with without_guards():
        is_channels_last = x.ndim > 3 and x.shape[1] > 3 and x.movedim(1, -1).is_contiguous()
    return x.is_cpu and not is_channels_last and not (x.ndim == 4 and sum(typical(call.shape[2:])) <= 128)


@converts("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", symbolic=True)
@converts("upsample_bicubic2d.vec _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec", symbolic=True)
def _blend(call: Call, x: Value, sizes: Sizes | None, corners: bool, scales: Sequence[float] | None) -> Value:
    mode, antialias = "cubic" if "cubic" in call.op else "linear", call.op.endswith("_aa") or None
    if mode == "linear" and not antialias and x.shape[2:] == call.shape[2:]:
        return x  # every kernel copies, whatever the factor
    keys = {"align_corners": corners, "antialias": antialias}
    return resampling.upsample(call.writer, x, mode, call.shape[2:], _scales(call, x, scales, (1,)), **keys)


def _scales(call: Call, x: Value, scales: Sequence[float] | None, ratios: Sizes) -> Sequence[float] | None:
    """Some kernels ignore a factor that rounds to one of these ratios of sizes."""
    axes, equal = zip(scales or (), x.shape[2:], call.shape[2:], strict=False), call.writer.symbols.equal
    if any(scale != times and equal(new, times * old) for scale, old, new in axes for times in ratios):
        raise SpecError("PyTorch's own kernels disagree on this scale_factor; give a size")
    return scales


@converts("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(call: Call, x: Value, grid: Value, mode: int, outside: int, corners: bool) -> Value:
    how = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[outside], corners
    return resampling.grid_sample(call.writer, x, grid, *how)


@converts("affine_grid_generator", symbolic=True)
def _affine_grid(call: Call, theta: Value, sizes: Sizes, corners: bool) -> Value:
    return resampling.affine_grid(call.writer, theta, call.shape[1:-1], corners)
