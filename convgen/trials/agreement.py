"""Whether a kernel agrees with `direct`, element by element, at sizes that the oracle could not reach.

Both multiply the same rounded operands and sum in float32, so they differ only in the order of the sum.
"""

import ml_dtypes
import numpy as np

from convgen.dtypes import Array
from convgen.runtime.gpu.device import Gpu, open_gpu
from convgen.trials.rig import Rig
from convgen.trials.trial import Trial

# What the order of a sum may change, as a share of the results' root mean square. Tensor cores truncate, and
# over 18,000 terms that can come to 3e-4. One missing term of as many is 7e-3.
SUM_ERROR = 1e-3
_BLOCK = 1 << 22


def compare(ordinal: int, trial: Trial, reference: Trial, batch: int | None = None) -> str | None:
    gpu = open_gpu(ordinal)
    return disagreement(result_of(gpu, trial, batch), result_of(gpu, reference, batch))


def result_of(gpu: Gpu, trial: Trial, batch: int | None = None) -> Array:
    with Rig(gpu, trial, batch) as rig:
        return rig.result()


def disagreement(actual: Array, expected: Array) -> str | None:
    """Both lie alike in memory. An element that is not finite disagrees."""
    ours, theirs = actual.ravel("K"), expected.ravel("K")
    sampled = theirs[:: theirs.size // _BLOCK | 1].astype(np.float64)
    slack = SUM_ERROR * float(np.sqrt(np.mean(np.square(sampled))))
    rounding = float(ml_dtypes.finfo(expected.dtype).eps)  # type: ignore[no-untyped-call]
    bits = f"u{expected.itemsize}"
    wrong, example = 0, ""
    for start in range(0, ours.size, _BLOCK):
        a, b = ours[start : start + _BLOCK], theirs[start : start + _BLOCK]
        # Converting is slow, and most elements are equal to the bit.
        suspects = np.flatnonzero((a.view(bits) != b.view(bits)) | ~np.isfinite(b))
        a, b = a[suspects].astype(np.float32), b[suspects].astype(np.float32)
        with np.errstate(invalid="ignore"):
            bad = np.flatnonzero(~(np.abs(a - b) <= slack + rounding * np.abs(b)) | ~np.isfinite(b))
        if bad.size and not wrong:
            example = f"{a[bad[0]]:g} for {b[bad[0]]:g} at offset {start + suspects[bad[0]]:,}"
        wrong += bad.size
    return f"{wrong:,} of {ours.size:,} elements differ from direct's, first {example}" if wrong else None
