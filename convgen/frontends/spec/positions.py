"""Where each output cell of an upsampling lies in its input: exactly, or as a framework works it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from convgen.errors import SpecError
from convgen.frontends.spec.layer import Scope
from convgen.frontends.spec.tables import BadKey
from convgen.ir.open_extents import open_extents, typical
from convgen.ir.resampling import AxisMap, FloatMap, FloatStep, Ratio
from convgen.ir.shapes import common_factor, extent, is_open, larger, least, most, smaller

Coordinates = Literal[
    "asymmetric",
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
Positions = Literal["exact", "pytorch", "pytorch_cpu", "onnxruntime"]

# A scale is read as the nearest fraction with no larger a denominator, so 0.6 is 3/5 even from a float32.
FINEST_SCALE = 2**16
# A longer axis keeps its framework's arithmetic, without a look at whether whole numbers would do.
_COMPARED_CELLS = 2**22
_HEADROOM = 1024
# ONNX Runtime takes a position within a millionth of a half for that half.
_UP_PAST = {"floor": None, "ceil": 0.0, "round_prefer_floor": 0.5 + 2**-20, "round_prefer_ceil": 0.5 - 1e-6}


@dataclass(frozen=True)
class Axis:
    source: int
    size: int
    factor: float | None  # where given, it places the cells; it may differ from the ratio of the sizes
    region: tuple[float, float] = (0.0, 1.0)  # that tf_crop_and_resize takes, as shares of the axis

    @property
    def is_open(self) -> bool:
        return is_open(self.source) or is_open(self.size)

    @property
    def ratio(self) -> tuple[int, int]:
        """Of input cells to output cells. It is in plain numbers if it is the same at every call."""
        if self.factor:
            return Fraction(self.factor).limit_denominator(FINEST_SCALE).as_integer_ratio()[::-1]
        cells, outputs = Fraction(typical(self.source), typical(self.size)).as_integer_ratio()
        return (cells, outputs) if self.source * outputs == self.size * cells else (self.source, self.size)


def axis_map(
    axis: Axis, coordinates: Coordinates, rounding: Rounding, positions: Positions
) -> AxisMap | FloatMap:
    """In whole numbers wherever those pick the same cells, since a pass can reason about them."""
    exact = _in_whole_numbers(*_line(axis, coordinates), rounding)
    if positions == "exact":
        return exact
    if positions == "onnxruntime":
        rounded = _as_onnxruntime(axis, coordinates, rounding, exact.jump)
    else:
        rounded = _as_pytorch(axis, coordinates == "half_pixel", positions == "pytorch_cpu", exact.jump)
    if open_extents((exact, rounded)) or least(axis.size) > _COMPARED_CELLS:
        return rounded
    cells = min(int(most(axis.size)), _COMPARED_CELLS)
    return exact if _pick_alike(exact, rounded, cells, most(axis.source) - 1) else rounded


def blending_map(axis: Axis, coordinates: Coordinates, antialias: bool = False) -> AxisMap:
    """To antialias, a filter is stretched as much as the axis shrinks."""
    line, (cells, outputs) = _in_whole_numbers(*_line(axis, coordinates), None), axis.ratio
    if not antialias or most(cells - outputs) <= 0:
        return line
    if line.step * outputs == cells * line.divisor:
        return replace(line, width=larger(line.step, line.divisor))
    step, start, divisor = (extent(each * outputs) for each in (line.step, line.start, line.divisor))
    return AxisMap(step, start, divisor, extent(larger(cells, outputs) * line.divisor))


def pytorch_antialiased_corners(axis: Axis) -> AxisMap:
    """There, align_corners sets only the scale, and the cells still lie by their centres."""
    cells, outputs = (axis.source - 1) * smaller(axis.size - 1, 1), larger(axis.size - 1, 1)
    line = _in_whole_numbers(2 * cells, cells - outputs, 2 * outputs, None)
    return replace(line, width=larger(line.step, line.divisor))


def needs_64_bits(scope: Scope, largest: Sequence[int], parts: object) -> bool:
    """For positions up to the `largest`, worked out from the sizes in `parts`.

    Such numbers are slow to divide. So sizes are held to 32, where that leaves them room to grow manyfold.
    """
    is_long = any(typical(each) * (_HEADROOM if is_open(each) else 1) >= 2**31 for each in largest)
    if max(typical(tuple(largest)), default=0) >= 2**62:
        raise SpecError("its positions would pass 64 bits; use smaller sizes or rounder fractions")
    for size in open_extents(parts) if is_long else largest:
        scope.require(extent(size), "<=", 2**31 - 1, "must fit its positions in 32 bits")
    return is_long


def scaled(source: int, factor: float, in_float32: bool) -> tuple[int, float]:
    """The size that a framework's rounded product gives, and the largest source for which that is so."""
    product: Any = np.float32 if in_float32 else np.float64
    if not is_open(source):
        return int(product(source) * product(factor)), math.inf
    times, per = Fraction(factor).limit_denominator(FINEST_SCALE).as_integer_ratio()
    if Fraction(factor) * per == times:  # then the product is exact, for as long as it fits
        return source * times // per, 2**24 // (times // (times & -times)) if in_float32 else math.inf
    return source * times // per, _last_exact(product, factor, times, per)


@lru_cache(64)
def _last_exact(product: Any, factor: float, times: int, per: int) -> int:
    sources = np.arange(_COMPARED_CELLS)
    differs = (sources.astype(product) * product(factor)).astype(np.int64) != sources * times // per
    return (int(differs.argmax()) or _COMPARED_CELLS) - 1


@lru_cache(64)
def _pick_alike(exact: AxisMap, rounded: FloatMap, cells: int, last: float) -> bool:
    ours, theirs = (line.cells(np.arange(cells)).clip(0, last) for line in (exact, rounded))
    return np.array_equal(ours, theirs)


def _line(axis: Axis, coordinates: Coordinates) -> tuple[int, int, int]:
    """How far apart the output's cells lie in the input, and where the first lies, over one divisor."""
    source, size, (cells, outputs) = axis.source, axis.size, axis.ratio
    match coordinates:
        case "asymmetric":
            return cells, 0, outputs
        case "align_corners":
            return source - 1, 0, larger(size - 1, 1)
        case "pytorch_half_pixel":
            return 2 * cells, (cells - outputs) * smaller(size - 1, 1), 2 * outputs
        case "half_pixel_symmetric":
            return 2 * cells, (source - 1) * outputs - (size - 1) * cells, 2 * outputs
        case "tf_half_pixel_for_nn":
            return 2 * cells, cells, 2 * outputs
        case "tf_crop_and_resize":
            (first, last, per), gaps = _as_fractions(axis.region), larger(size - 1, 1)
            # A lone output lies in the middle.
            start = 2 * first * gaps + (last - first) * (1 - smaller(size - 1, 1))
            return 2 * (last - first) * (source - 1), start * (source - 1), 2 * per * gaps
    return 2 * cells, cells - outputs, 2 * outputs


def _as_fractions(region: tuple[float, float]) -> tuple[int, int, int]:
    """Two numerators and their denominator: a small one if that gives the same float32s."""
    ends = [Fraction(end).limit_denominator(FINEST_SCALE) for end in region]
    per = math.lcm(*(end.denominator for end in ends))
    if per > 2**24 or not np.array_equal(np.array(ends, np.float32), np.array(region, np.float32)):
        per = 2**24
    return round(region[0] * per), round(region[1] * per), per


def _in_whole_numbers(step: int, start: int, divisor: int, rounding: Rounding | None) -> AxisMap:
    """Every way to round becomes a floor, by a shift of the start."""
    halves = {"round_prefer_floor": -1, "round_prefer_ceil": 1}.get(rounding or "", 0)
    doubled = (2 * step, 2 * start + halves * divisor, 2 * divisor)
    step, start, divisor = (extent(each // common_factor(*doubled)) for each in doubled)
    upwards = divisor - 1 if rounding in ("ceil", "round_prefer_floor") else 0
    return AxisMap(step, extent(start + upwards), divisor, divisor)


def _as_pytorch(axis: Axis, centres: bool, general_cpu_kernel: bool, jump: Fraction) -> FloatMap:
    step = float(np.float32(1 / axis.factor)) if axis.factor else _ratio(*axis.ratio)
    if not centres:
        return FloatMap(jump, (FloatStep("mul", step),))
    if not general_cpu_kernel:
        return FloatMap(jump, (FloatStep("add", 0.5), FloatStep("mul", step)))
    # That kernel finds the position as the linear modes do, and then rounds it.
    return FloatMap(jump, (FloatStep("add", 0.5), FloatStep("fma", step, -0.5), FloatStep("add", 0.5)))


def _as_onnxruntime(axis: Axis, coordinates: Coordinates, rounding: Rounding, jump: Fraction) -> FloatMap:
    source, size = axis.source, axis.size
    scale = float(np.float32(axis.factor)) if axis.factor else _ratio(*axis.ratio[::-1])
    centre, divide, back = FloatStep("add", 0.5), FloatStep("div", scale), FloatStep("add", -0.5)
    steps: tuple[FloatStep, ...]
    match coordinates:
        case _ if scale == 1:
            steps = ()
        case "asymmetric":
            steps = (divide,)
        case "tf_half_pixel_for_nn":
            steps = (centre, divide)
        case "align_corners":
            steps = (FloatStep("mul", _ratio(source - 1)), FloatStep("div", _ratio(larger(size - 1, 1))))
        case "pytorch_half_pixel" if least(size) <= 1:
            steps = (centre, divide, back, FloatStep("mul", _ratio(smaller(size - 1, 1))))
        case "half_pixel_symmetric":
            if axis.is_open:
                raise BadKey("positions", "with half_pixel_symmetric it needs fixed sizes; use 'exact'")
            cells, outputs = np.float32(source), np.float32(size)
            shift = FloatStep("add", float(cells / 2 * (1 - outputs / (np.float32(divide.number) * cells))))
            return FloatMap(jump, (centre, divide, shift, back), _UP_PAST[rounding], in_float64=True)
        case _:
            steps = (centre, divide, back)
    return FloatMap(jump, steps, _UP_PAST[rounding])


def _ratio(dividend: int, divisor: int = 1) -> float | Ratio:
    ratio = Ratio(extent(dividend), extent(divisor))
    return ratio if open_extents(ratio) else ratio.value
