"""Whether a kernel agrees with its plain form, element by element, at sizes that the oracle could not reach.

Both sum in float32. Convolutions multiply the same rounded operands, so they differ only in the
order of the sum, but for their `Tolerance`. The results stay on the GPU, which compares them far sooner than
the host could.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod, sqrt

import ml_dtypes
import numpy as np

from convgen.base import limits
from convgen.measure.probes import probe
from convgen.measure.rig import Result, Rig
from convgen.measure.tolerance import Tolerance
from convgen.measure.trial import Trial
from convgen.runtime.gpu.device import Gpu, open_gpu

# What the order of a sum may change, as a share of the results' root mean square. Tensor cores truncate, and
# over 18,000 terms that can come to 3e-4. One missing term of as many is 7e-3.
SUM_ERROR = 1e-3
_NONE = Tolerance()
_TALLY = struct.Struct("<QQf4x")


@dataclass(frozen=True)
class _Tally:
    wrong: int
    first_wrong: int
    squares: float


def compare(ordinal: int, trial: Trial, reference: Trial, batch: int | None = None) -> str | None:
    gpu = open_gpu(ordinal)
    with Rig(gpu, trial, batch) as actual, Rig(gpu, reference, batch) as expected:
        return first_disagreement(gpu, actual.results(), expected.results(), reference.tolerance)


def first_disagreement(
    gpu: Gpu, actual: Sequence[Result], expected: Sequence[Result], tolerance: Tolerance
) -> str | None:
    for number, pair in enumerate(zip(actual, expected, strict=True), 1):
        if cause := disagreement(gpu, *pair, tolerance):
            return f"in result {number} of {len(actual)}, {cause}" if len(actual) > 1 else cause
    return None


def disagreement(gpu: Gpu, actual: Result, expected: Result, tolerance: Tolerance = _NONE) -> str | None:
    """Both lie alike in memory. An element that is not finite disagrees, unless outliers are expected."""
    elements, dtype = prod(expected.shape), expected.dtype
    own = _tally(gpu, expected, expected, 0)  # its wrong elements are those that are not finite
    slack = (SUM_ERROR + tolerance.rounding) * sqrt(own.squares / elements)
    tally = _tally(gpu, actual, expected, slack if np.isfinite(slack) else 0)
    if tally.wrong <= (own.wrong + tolerance.outliers * (elements - own.wrong) if tolerance.outliers else 0):
        return None
    found, wanted = (
        float(gpu.read(result.address + tally.first_wrong * dtype.bytes, dtype.bytes).view(dtype.numpy)[0])
        for result in (actual, expected)
    )
    example = f"{found:g} for {wanted:g} at offset {tally.first_wrong:,}"
    return f"{tally.wrong:,} of {elements:,} elements differ from direct's, first {example}"


def _tally(gpu: Gpu, actual: Result, expected: Result, slack: float) -> _Tally:
    elements, dtype = prod(expected.shape), expected.dtype
    axes = sorted(zip(expected.strides, expected.shape, strict=True))
    strides, sizes = zip(*axes, *[(0, 1)] * (limits.RANK - len(axes)), strict=True)
    rounding = 0 if dtype.is_integer else float(ml_dtypes.finfo(dtype.numpy).eps)  # type: ignore[no-untyped-call]
    shape = struct.pack(f"<{2 + 2 * limits.RANK}q", elements, len(axes), *sizes, *strides)
    start = gpu.reserve(len(shape) + _TALLY.size)
    try:
        gpu.write(start, np.frombuffer(shape + _TALLY.pack(0, 2**64 - 1, 0), np.uint8))
        tally = start + len(shape)
        parameters = [
            *(struct.pack("<Q", address) for address in (actual.address, expected.address, start, tally)),
            *(struct.pack("<f", bound) for bound in (slack, rounding)),
        ]
        values = {"dtype": dtype, "element_types": {dtype.cuda}}
        with probe(gpu, "compare", elements, parameters, most_axes=limits.RANK, **values) as enqueue:
            enqueue()
            return _Tally(*_TALLY.unpack(gpu.read(tally, _TALLY.size).tobytes()))
    finally:
        gpu.free(start)
