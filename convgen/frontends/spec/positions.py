"""Where each output cell of an upsampling lies in its input: exactly, or as a framework works it out."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from convgen.ir.resampling import AxisMap, FloatMap, FloatStep

Coordinates = Literal[
    "asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"
]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
Positions = Literal["exact", "pytorch", "pytorch_cpu", "onnxruntime"]

# A scale is read as the nearest fraction with no larger a denominator, so 0.6 is 3/5 even from a float32.
FINEST_SCALE = 2**16
_HALF = Fraction(1, 2)
# A longer axis keeps its framework's arithmetic, without a look at whether whole numbers would do.
_COMPARED_CELLS = 2**22
# ONNX Runtime takes a position within a millionth of a half for that half.
_UP_PAST = {"floor": None, "ceil": 0.0, "round_prefer_floor": 0.5 + 2**-20, "round_prefer_ceil": 0.5 - 1e-6}


@dataclass(frozen=True)
class Axis:
    source: int
    size: int
    factor: float | None  # where given, it places the cells; it may differ from the ratio of the sizes


def axis_map(
    axis: Axis, coordinates: Coordinates, rounding: Rounding | None, positions: Positions
) -> AxisMap | FloatMap:
    """In whole numbers wherever those pick the same cells, since a pass can reason about them."""
    exact = _in_whole_numbers(*_line(axis, coordinates), rounding)
    if positions == "exact" or rounding is None:
        return exact
    if positions == "onnxruntime":
        rounded = _as_onnxruntime(axis, coordinates, rounding, exact.jump)
    else:
        rounded = _as_pytorch(axis, coordinates == "half_pixel", positions == "pytorch_cpu", exact.jump)
    if axis.size > _COMPARED_CELLS:
        return rounded
    ours, theirs = (line.cells(np.arange(axis.size)).clip(0, axis.source - 1) for line in (exact, rounded))
    return exact if np.array_equal(ours, theirs) else rounded


def _line(axis: Axis, coordinates: Coordinates) -> tuple[Fraction, Fraction]:
    """How far apart the output's cells lie in the input, and where the first lies."""
    source, size, factor = axis.source, axis.size, axis.factor
    step = 1 / Fraction(factor).limit_denominator(FINEST_SCALE) if factor else Fraction(source, size)
    match coordinates:
        case "asymmetric":
            return step, Fraction(0)
        case "align_corners":
            return Fraction(source - 1, max(size - 1, 1)), Fraction(0)
        case "pytorch_half_pixel" if size == 1:
            return step, Fraction(0)
        case "half_pixel_symmetric":
            return step, (source - 1 - (size - 1) * step) * _HALF
    return step, (step - 1) * _HALF


def _in_whole_numbers(step: Fraction, start: Fraction, rounding: Rounding | None) -> AxisMap:
    """Every way to round becomes a floor, by a shift of the start."""
    start += {"round_prefer_floor": -_HALF, "round_prefer_ceil": _HALF}.get(rounding or "", 0)
    divisor = math.lcm(step.denominator, start.denominator)
    upwards = divisor - 1 if rounding in ("ceil", "round_prefer_floor") else 0
    return AxisMap(int(step * divisor), int(start * divisor) + upwards, divisor)


def _as_pytorch(axis: Axis, centres: bool, general_cpu_kernel: bool, jump: Fraction) -> FloatMap:
    step = float(
        np.float32(1 / axis.factor) if axis.factor else np.float32(axis.source) / np.float32(axis.size)
    )
    if not centres:
        return FloatMap(jump, (FloatStep("mul", step),))
    if not general_cpu_kernel:
        return FloatMap(jump, (FloatStep("add", 0.5), FloatStep("mul", step)))
    # That kernel finds the position as the linear modes do, and then rounds it.
    return FloatMap(jump, (FloatStep("add", 0.5), FloatStep("fma", step, -0.5), FloatStep("add", 0.5)))


def _as_onnxruntime(axis: Axis, coordinates: Coordinates, rounding: Rounding, jump: Fraction) -> FloatMap:
    source, size = np.float32(axis.source), np.float32(axis.size)
    scale = np.float32(axis.factor) if axis.factor else size / source
    centre, divide, back = FloatStep("add", 0.5), FloatStep("div", float(scale)), FloatStep("add", -0.5)
    steps: tuple[FloatStep, ...]
    match coordinates:
        case _ if scale == 1:
            steps = ()
        case "align_corners" | "pytorch_half_pixel" if size == 1:
            steps = (FloatStep("mul", 0.0),)
        case "asymmetric":
            steps = (divide,)
        case "align_corners":
            steps = (FloatStep("mul", float(source - 1)), FloatStep("div", float(size - 1)))
        case "half_pixel_symmetric":
            shift = FloatStep("add", float(source / 2 * (1 - size / (scale * source))))
            return FloatMap(jump, (centre, divide, shift, back), _UP_PAST[rounding], in_float64=True)
        case _:
            steps = (centre, divide, back)
    return FloatMap(jump, steps, _UP_PAST[rounding])
