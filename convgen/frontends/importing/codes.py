"""What a writer remembers of quantized values, so that layers can work on the eight bits behind them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convgen.frontends.importing.opaque import Opaque
from convgen.ir.dtypes import Array

_MOVERS = ("reshape", "transpose", "slice", "concat", "pixel_shuffle", "max_pool")


class Scaling(NamedTuple):
    scale: Array
    zero_point: Array | None  # None where all are zero
    axis: int | None  # if there is one for each cell of an axis

    @property
    def stored(self) -> dict[str, Array | None]:
        return {"scale": self.scale, "zero_point": self.zero_point}


class Codes:
    def __init__(self) -> None:
        self._scalings: dict[object, Scaling] = {}
        self._weights: dict[int, tuple[Array, Array, Scaling]] = {}  # by the address of the real values

    def scaling(self, scale: Array, zero_point: Array | None, axis: int | None) -> Scaling:
        """Equal ones are one object, and so their layers share weights."""
        shape = () if axis is None else (-1,)
        scale = scale.astype(np.float32).reshape(shape)
        if zero_point is not None:
            zero_point = np.array(zero_point).reshape(shape) if zero_point.astype(np.float32).any() else None
        key = scale.tobytes(), None if zero_point is None else (zero_point.dtype, zero_point.tobytes()), axis
        return self._scalings.setdefault(key, Scaling(scale, zero_point, axis))

    def remember(self, real: Array, codes: Array, scaling: Scaling) -> None:
        if real.flags.c_contiguous:
            self._weights[_address(real)] = real, np.ascontiguousarray(codes), scaling

    def remember_cast(self, real: Array, cast: Array) -> None:
        """Other floats stand for the same eight bits, unless the first had been rounded already."""
        if (found := self._weights.get(_address(real))) and real.dtype in (np.float32, cast.dtype):
            known, codes, scaling = found
            if (known.shape, known.strides) == (real.shape, real.strides):
                self.remember(cast, codes, scaling)

    def of_weight(
        self, weight: Array, axis: int = 0, groups: int = 1
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A product's arrays and its keys. `axis` has the output channels of each of so many groups.

        The weight may be a transposed or reshaped view of one that was dequantized.
        """
        if isinstance(weight, Opaque) or _address(weight) not in self._weights:
            return {"weight": weight}, {}
        real, codes, (scale, zero_point, along) = self._weights[_address(weight)]
        if weight.shape[:2] == (groups, 1):  # depthwise, so each filter is an output channel
            axis, groups = 0, 1
        channels = weight.shape[axis], weight.strides[axis]
        if along is not None and channels != (real.shape[along], real.strides[along]):
            return {"weight": weight}, {}

        def for_each(numbers: Array) -> Array:
            return np.tile(np.broadcast_to(numbers, channels[:1]), groups)

        stored = {
            "weight": as_strided(
                codes.view(np.uint8), weight.shape, [step // real.itemsize for step in weight.strides]
            ).view(codes.dtype),
            "weight_scale": for_each(scale),
            "weight_zero_point": None if zero_point is None else for_each(zero_point),
        }
        lacks = zero_point is None and codes.dtype.kind in "iu"
        return stored, {"weight_dtype": codes.dtype.name, "weight_zero_point": False if lacks else None}


def only_picks(table: Mapping[str, Any]) -> bool:
    """Whether each cell of a layer's result is one of its input's, whatever one scale does to them all."""
    if table["op"] == "upsample":  # a region may reach outside, where a number fills in
        return table["mode"].startswith("nearest") and not table.get("region")
    return table["op"] in _MOVERS


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
