"""Upsampling, padding and pixel shuffle."""

import math
from fractions import Fraction
from typing import Annotated, Literal

from pydantic import Field

from convgen.frontends.spec.convolutions import check_padding_fits
from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Finite, Flag, Integer, Keyword, Number, OneOrMore, Positive
from convgen.ir.graph import Node
from convgen.ir.resampling import AxisMap, Pad, PadMode, PixelShuffle, Upsample

Coordinates = Literal[
    "asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"
]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]

# A scale is read as the nearest fraction with no larger a denominator, so 0.6 is 3/5 even from a float32.
FINEST_SCALE = 2**16
Scale = Annotated[Finite, Field(ge=1 / FINEST_SCALE, le=FINEST_SCALE)]
HALF = Fraction(1, 2)


class UpsampleLayer(Layer):
    mode: Keyword[Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear"]] = "nearest"
    scale_factor: OneOrMore[Scale] | None = None
    size: OneOrMore[Positive] | None = None
    align_corners: Flag = False
    coordinates: Keyword[Coordinates] | None = None
    rounding: Keyword[Rounding] | None = None

    def build(self, scope: Scope) -> Node:
        rank, sources = scope.spatial_rank(), scope.shape[2:]
        if {"bilinear": 2, "trilinear": 3}.get(self.mode, rank) != rank:
            raise BadKey(
                "mode", f"{self.mode!r} does not suit {rank} spatial axes; 'linear' takes any number"
            )
        if self.size is not None and self.scale_factor is None:
            sizes = scope.per_axis("size", self.size)
            scales = list(map(Fraction, sizes, sources))
        elif self.scale_factor is not None and self.size is None:
            factors = scope.per_axis("scale_factor", self.scale_factor)
            sizes = tuple(
                math.floor(source * factor) for source, factor in zip(sources, factors, strict=True)
            )
            scales = [Fraction(factor).limit_denominator(FINEST_SCALE) for factor in factors]
        else:
            raise BadKey("scale_factor", "give either it or size")
        if min(sizes) < 1:
            raise BadKey("scale_factor", "it leaves an axis with no cells; raise it")

        coordinates, rounding = self._conventions()
        lines = [_line(coordinates, *axis) for axis in zip(sources, sizes, scales, strict=True)]
        maps = tuple(_in_whole_numbers(*line, rounding) for line in lines)
        return scope.add(Upsample("linear" if rounding is None else "nearest", sizes, maps), scope.input)

    def _conventions(self) -> tuple[Coordinates, Rounding | None]:
        if self.align_corners and self.coordinates not in (None, "align_corners"):
            raise BadKey("align_corners", f"coordinates says {self.coordinates!r}; keep one of them")
        if self.mode.endswith("linear"):
            if self.rounding:
                raise BadKey("rounding", "only the nearest modes round; leave it out")
            return self.coordinates or ("align_corners" if self.align_corners else "half_pixel"), None
        if self.align_corners:
            raise BadKey("align_corners", "it is for the linear modes; leave it out, or use coordinates")
        if self.mode == "nearest":
            return self.coordinates or "asymmetric", self.rounding or "floor"
        return self.coordinates or "half_pixel", self.rounding or "round_prefer_ceil"


def _line(coordinates: Coordinates, source: int, size: int, scale: Fraction) -> tuple[Fraction, Fraction]:
    """How far apart the output's cells lie in the input, and where the first lies."""
    step = 1 / scale
    match coordinates:
        case "asymmetric":
            return step, Fraction(0)
        case "align_corners":
            return Fraction(source - 1, max(size - 1, 1)), Fraction(0)
        case "pytorch_half_pixel" if size == 1:
            return step, Fraction(0)
        case "half_pixel_symmetric":
            return step, (source - 1 - (size - 1) * step) * HALF
    return step, (step - 1) * HALF


def _in_whole_numbers(step: Fraction, start: Fraction, rounding: Rounding | None) -> AxisMap:
    """Every way to round becomes a floor, by a shift of the start."""
    start += {"round_prefer_floor": -HALF, "round_prefer_ceil": HALF}.get(rounding or "", 0)
    divisor = math.lcm(step.denominator, start.denominator)
    upwards = divisor - 1 if rounding in ("ceil", "round_prefer_floor") else 0
    return AxisMap(int(step * divisor), int(start * divisor) + upwards, divisor)


class PadLayer(Layer):
    pad: tuple[Integer, ...] | None = None  # as in torch.nn.functional.pad: two for each axis, from the last
    padding: OneOrMore[Integer | tuple[Integer, Integer]] | None = None  # as in conv
    axis: OneOrMore[Integer] | None = None  # the axes that `padding` is for; default: the spatial ones
    mode: Keyword[PadMode] = "constant"
    value: Number = 0.0

    def build(self, scope: Scope) -> Node:
        pairs = self._pairs(scope)
        padding = tuple(pairs.get(axis, (0, 0)) for axis in range(len(scope.shape)))
        if self.mode != "constant" and (self.value != 0 or min(map(min, padding)) < 0):
            raise BadKey("mode", "only 'constant' takes a value or negative padding")
        check_padding_fits(self.mode, padding, scope.shape)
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
        return {axis: (p, p) if isinstance(p, int) else p for axis, p in zip(axes, amounts, strict=True)}


class PixelShuffleLayer(Layer):
    upscale_factor: Positive

    def build(self, scope: Scope) -> Node:
        return scope.add(PixelShuffle(self.upscale_factor), scope.input)
