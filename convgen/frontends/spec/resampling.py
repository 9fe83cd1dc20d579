"""Upsampling, padding and pixel shuffle."""

from math import inf
from typing import Annotated, Literal

from pydantic import Field

from convgen.frontends.spec.convolutions import check_padding_fits
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.positions import (
    FINEST_SCALE,
    Axis,
    Coordinates,
    Positions,
    Rounding,
    axis_map,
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
from convgen.ir.resampling import AxisMap, FloatMap, Pad, PadMode, PixelShuffle, Upsample
from convgen.ir.shapes import extent, is_open

Scale = Annotated[Finite, Field(ge=1 / FINEST_SCALE, le=FINEST_SCALE)]
_HEADROOM = 1024


class UpsampleLayer(Layer):
    mode: Keyword[Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear"]] = "nearest"
    scale_factor: OneOrMore[Scale] | None = None
    size: OneOrMore[Length] | None = None
    align_corners: Flag = False
    coordinates: Keyword[Coordinates] | None = None
    rounding: Keyword[Rounding] | None = None
    positions: Keyword[Positions] = "exact"

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType) if self.mode.startswith("nearest") else FLOATS

    def build(self, scope: Scope) -> Node:
        rank, sources = scope.spatial_rank(), scope.shape[2:]
        if {"bilinear": 2, "trilinear": 3}.get(self.mode, rank) != rank:
            raise BadKey(
                "mode", f"{self.mode!r} does not suit {rank} spatial axes; 'linear' takes any number"
            )
        if self.size is not None and self.scale_factor is None:
            wanted = [scope.length("size", size) for size in scope.per_axis("size", self.size)]
            if min(typical(tuple(wanted))) < 1:
                raise BadKey("size", "use sizes from 1 up")
            axes = [Axis(*sizes, None) for sizes in zip(sources, wanted, strict=True)]
        elif self.scale_factor is not None and self.size is None:
            factors = zip(sources, scope.per_axis("scale_factor", self.scale_factor), strict=True)
            axes = [self._scaled(scope, *pair) for pair in factors]
        else:
            raise BadKey("scale_factor", "give either it or size")
        sizes = tuple(axis.size for axis in axes)
        if min(typical(sizes)) < 1:
            raise BadKey("scale_factor", "it leaves an axis with no cells; raise it")

        coordinates, rounding = self._conventions()
        maps = tuple(axis_map(axis, coordinates, rounding, self.positions) for axis in axes)
        mode: Literal["linear", "nearest"] = "linear" if rounding is None else "nearest"
        return scope.add(Upsample(mode, sizes, maps, _needs_64_bits(scope, axes, maps)), scope.input)

    def _scaled(self, scope: Scope, source: int, factor: float) -> Axis:
        size, largest = scaled(source, factor, in_float32=self.positions == "onnxruntime")
        if largest < inf and not scope.require(
            source, "<=", int(largest), f"must round {factor:g} times it exactly"
        ):
            raise BadKey("scale_factor", f"with a named size, {factor:g} rounds unevenly; give size instead")
        return Axis(source, extent(size), factor)

    def _conventions(self) -> tuple[Coordinates, Rounding | None]:
        if self.align_corners and self.coordinates not in (None, "align_corners"):
            raise BadKey("align_corners", f"coordinates says {self.coordinates!r}; keep one of them")
        if self.mode.endswith("linear"):
            if self.rounding:
                raise BadKey("rounding", "only the nearest modes round; leave it out")
            if self.positions != "exact":
                raise BadKey("positions", "it is for the nearest modes; leave it out")
            return self.coordinates or ("align_corners" if self.align_corners else "half_pixel"), None
        if self.align_corners:
            raise BadKey("align_corners", "it is for the linear modes; leave it out, or use coordinates")
        if self.positions.startswith("pytorch") and (self.coordinates or self.rounding):
            raise BadKey("positions", "PyTorch has no coordinates or rounding; leave those out")
        if self.mode == "nearest":
            return self.coordinates or "asymmetric", self.rounding or "floor"
        return self.coordinates or "half_pixel", self.rounding or "round_prefer_ceil"


def _needs_64_bits(scope: Scope, axes: list[Axis], maps: tuple[AxisMap | FloatMap, ...]) -> bool:
    """They are slow to divide. So sizes are held to 32, where that leaves them room to grow manyfold."""
    lines = [(axis, line) for axis, line in zip(axes, maps, strict=True) if isinstance(line, AxisMap)]
    # A start lies within a step and two divisors of zero.
    largest = [(axis.size + 1) * line.step + (axis.source + 2) * line.divisor for axis, line in lines]
    is_long = any(typical(each) * (_HEADROOM if is_open(each) else 1) >= 2**31 for each in largest)
    for size in open_extents(maps) if is_long else largest:
        scope.require(extent(size), "<=", 2**31 - 1, "must fit its positions in 32 bits")
    return is_long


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
