"""Resampling, padding and pixel shuffle."""

from dataclasses import replace
from math import ceil, inf
from typing import Annotated, Literal, get_args

from pydantic import Field

from convgen.frontends.spec.convolutions import check_padding_fits
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.pooling import add_adaptive_pool
from convgen.frontends.spec.positions import (
    FINEST_SCALE,
    Axis,
    Coordinates,
    Positions,
    Rounding,
    axis_map,
    blending_map,
    needs_64_bits,
    pytorch_antialiased_corners,
    scaled,
)
from convgen.frontends.spec.tables import (
    BadKey,
    Finite,
    Flag,
    Integer,
    Keyword,
    Length,
    Number,
    OneOrMore,
    Positive,
)
from convgen.ir.dtypes import FLOATS, DType
from convgen.ir.graph import Node
from convgen.ir.open_extents import open_extents, typical
from convgen.ir.resampling import (
    CUBIC_COEFFICIENT,
    AxisMap,
    Crop,
    GridSample,
    Interpolation,
    Outside,
    Pad,
    PadMode,
    PixelShuffle,
    Upsample,
)
from convgen.ir.shapes import extent

Scale = Annotated[Finite, Field(ge=1 / FINEST_SCALE, le=FINEST_SCALE)]
Share = Annotated[Finite, Field(ge=-64, le=64)]
Blending = Literal["linear", "bilinear", "trilinear", "cubic", "bicubic"]


class UpsampleLayer(Layer):
    mode: Keyword[Literal["nearest", "nearest-exact", "area", Blending]] = "nearest"
    scale_factor: OneOrMore[Scale] | None = None
    size: OneOrMore[Length] | None = None
    align_corners: Flag = False
    coordinates: Keyword[Coordinates] | None = None
    rounding: OneOrMore[Keyword[Rounding]] | None = None
    positions: Keyword[Positions] = "exact"
    antialias: Flag = False
    exclude_outside: Flag | None = None
    cubic_coefficient: Annotated[Finite, Field(ge=-3, le=0)] | None = None
    region: tuple[tuple[Share, Share], ...] | None = None
    fill: Number = 0.0

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType) if self.mode.startswith("nearest") else FLOATS

    def build(self, scope: Scope) -> Node:
        self._check_keys()
        axes = self._axes(scope)
        if self.mode == "area":
            return add_adaptive_pool(scope, "avg", tuple(axis.size for axis in axes))
        op = self._nearest(scope, axes) if self.mode.startswith("nearest") else self._blending(scope, axes)
        if any(not 0 <= end <= 1 for axis in axes for end in axis.region):
            unrounded = tuple(blending_map(axis, "tf_crop_and_resize") for axis in axes)
            op = replace(op, crop=Crop(unrounded, self.fill))
        lines = [(axis, line) for axis, line in zip(axes, op.maps, strict=True) if isinstance(line, AxisMap)]
        is_long = needs_64_bits(scope, [_farthest(*pair) for pair in lines], (op.maps, op.crop))
        return scope.add(replace(op, is_long=is_long), scope.input)

    def _check_keys(self) -> None:
        """That each has a meaning beside the others."""
        is_nearest, blends = self.mode.startswith("nearest"), self.mode in get_args(Blending)
        crops = self.coordinates == "tf_crop_and_resize"
        for keys, suits, purpose in (
            (("rounding", "positions"), is_nearest, "the nearest modes"),
            (("align_corners", "antialias", "exclude_outside"), blends, "the cubic and linear modes"),
            (("cubic_coefficient",), self.mode.endswith("cubic"), "the cubic modes"),
            (("coordinates",), self.mode != "area", "other modes than area"),
            (("region", "fill"), crops, 'coordinates = "tf_crop_and_resize"'),
            (("positions",), not crops, "other coordinates"),
        ):
            for key in keys:
                if not suits and getattr(self, key) != type(self).model_fields[key].default:
                    raise BadKey(key, f"it is for {purpose}; leave it out")
        if self.align_corners and self.coordinates not in (None, "align_corners"):
            raise BadKey("align_corners", f"coordinates says {self.coordinates!r}; keep one of them")
        if self.positions.startswith("pytorch") and (self.coordinates or self.rounding):
            raise BadKey("positions", "PyTorch has no coordinates or rounding; leave those out")

    def _axes(self, scope: Scope) -> list[Axis]:
        sources, regions = scope.shape[2:], scope.per_axis("region", self.region or ((0.0, 1.0),))
        if self.size is None and self.scale_factor is None:
            raise BadKey("scale_factor", "give either it or size")
        factors = (None,) if self.scale_factor is None else self.scale_factor
        wanted = (None,) if self.size is None else self.size
        given = zip(scope.per_axis("size", wanted), scope.per_axis("scale_factor", factors), strict=True)
        return [
            Axis(source, self._size(scope, source, size, factor), factor, region)
            for source, (size, factor), region in zip(sources, given, regions, strict=True)
        ]

    def _size(self, scope: Scope, source: int, written: int | str | None, factor: float | None) -> int:
        if written is not None:
            if typical(size := scope.length("size", written)) < 1:
                raise BadKey("size", "use sizes from 1 up")
            if factor and (open_extents((source, size)) or not -1 < size - source * factor < 0.501):
                raise BadKey(
                    "scale_factor", "give either it or size, unless a fixed size is what it rounds to"
                )
            return size
        assert factor
        size, largest = scaled(source, factor, in_float32=self.positions == "onnxruntime")
        if largest < inf and not scope.require(
            source, "<=", int(largest), f"must round {factor:g} times it exactly"
        ):
            raise BadKey("scale_factor", f"with a named size, {factor:g} rounds unevenly; give size instead")
        if typical(size := extent(size)) < 1:
            raise BadKey("scale_factor", "it leaves an axis with no cells; raise it")
        return size

    def _nearest(self, scope: Scope, axes: list[Axis]) -> Upsample:
        by_centres = self.mode == "nearest-exact"
        coordinates = self.coordinates or ("half_pixel" if by_centres else "asymmetric")
        usual: Rounding = "round_prefer_ceil" if by_centres else "floor"
        rounded = zip(axes, scope.per_axis("rounding", self.rounding or (usual,)), strict=True)
        maps = tuple(axis_map(axis, coordinates, rounding, self.positions) for axis, rounding in rounded)
        return Upsample("nearest", tuple(axis.size for axis in axes), maps)

    def _blending(self, scope: Scope, axes: list[Axis]) -> Upsample:
        """The defaults are PyTorch's, which follows Pillow to antialias."""
        if {"bi": 2, "tr": 3}.get(self.mode[:2], len(axes)) != len(axes):
            plain = _interpolation(self.mode)
            raise BadKey("mode", f"{self.mode!r} does not suit {len(axes)} spatial axes; {plain!r} takes any")
        coordinates = self.coordinates or ("align_corners" if self.align_corners else "half_pixel")
        if self.antialias and self.align_corners and not self.coordinates:
            maps = tuple(map(pytorch_antialiased_corners, axes))
        else:
            maps = tuple(blending_map(axis, coordinates, self.antialias) for axis in axes)
        usual = -0.5 if self.antialias else CUBIC_COEFFICIENT
        return Upsample(
            _interpolation(self.mode),
            tuple(axis.size for axis in axes),
            maps,
            antialias=self.antialias,
            excludes_outside=self.antialias if self.exclude_outside is None else self.exclude_outside,
            coefficient=usual if self.cubic_coefficient is None else self.cubic_coefficient,
        )


def _interpolation(mode: str) -> Interpolation:
    return "cubic" if mode.endswith("cubic") else "linear" if mode.endswith("linear") else "nearest"


def _farthest(axis: Axis, line: AxisMap) -> int:
    """No position or tap lies farther from zero, in units of the divisor."""
    lengths = ceil(max(1, *map(abs, axis.region)))
    step = line.step if axis.region[0] <= axis.region[1] else -line.step
    stretch = 4 * (line.width - line.divisor)
    return (axis.size + 1) * step + (axis.source + 2) * line.divisor * lengths + stretch


class GridSampleLayer(Layer):
    arity = range(2, 3)

    mode: Keyword[Literal["nearest", Blending]] = "linear"
    padding_mode: Keyword[Outside] = "zeros"
    align_corners: Flag = False

    def leading(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        return sources[:1]

    def build(self, scope: Scope) -> Node:
        scope.spatial_rank()
        op = GridSample(_interpolation(self.mode), self.padding_mode, self.align_corners)
        return scope.add(op, *scope.inputs)


class PadLayer(Layer):
    pad: tuple[Length, ...] | None = None  # as in torch.nn.functional.pad: two for each axis, from the last
    padding: OneOrMore[Length | tuple[Length, Length]] | None = None  # as in conv
    axis: OneOrMore[Integer] | None = None  # the axes that `padding` is for; default: the spatial ones
    mode: Keyword[PadMode] = "constant"
    value: Number = 0.0

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType)

    def build(self, scope: Scope) -> Node:
        pairs = self._pairs(scope)
        written = (pairs.get(axis, (0, 0)) for axis in range(len(scope.shape)))
        key = "padding" if self.pad is None else "pad"
        padding = tuple((scope.length(key, before), scope.length(key, after)) for before, after in written)
        grows = (scope.require(amount, ">=", 0, "cannot crop") for pair in padding for amount in pair)
        if self.mode != "constant" and (self.value != 0 or not all(grows)):
            raise BadKey("mode", "only 'constant' takes a value or negative padding")
        check_padding_fits(scope, self.mode, padding, scope.shape)
        return scope.add(Pad(padding, self.mode, self.value), scope.input)

    def _pairs(self, scope: Scope) -> dict[int, tuple[int, int]]:
        rank = len(scope.shape)
        if self.pad is not None and self.padding is self.axis is None:
            if len(self.pad) % 2 or len(self.pad) >= 2 * rank:
                raise BadKey(
                    "pad", f"give two numbers for each axis from the last, and {2 * rank - 2} at most"
                )
            return {rank - 1 - i // 2: (self.pad[i], self.pad[i + 1]) for i in range(0, len(self.pad), 2)}
        if self.pad is not None or self.padding is None:
            raise BadKey("pad", "give either pad alone, or padding")
        axes = range(2, 2 + scope.spatial_rank()) if self.axis is None else scope.axes("axis", self.axis)
        if len(self.padding) not in (1, len(axes)):
            raise BadKey("padding", f"give one number or pair, or one for each of the {len(axes)} axes")
        amounts = self.padding * (len(axes) // len(self.padding))
        return {axis: p if isinstance(p, tuple) else (p, p) for axis, p in zip(axes, amounts, strict=True)}


class PixelShuffleLayer(Layer):
    upscale_factor: Positive

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType)

    def build(self, scope: Scope) -> Node:
        return scope.add(PixelShuffle(self.upscale_factor), scope.input)
