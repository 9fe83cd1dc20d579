"""The batch as a symbol, and the bounds within which a graph's decisions stay as they were taken.

Where a graph needs a number that depends on the batch, such as `batch // 4` or `batch < 4`, the bounds close
in until that number is the same all through them.
"""

from bisect import bisect_left
from collections.abc import Callable

from convgen.base import limits
from convgen.ir.shapes import Range
from convgen.ir.size import BATCH, Size, maximum, minimum

_LARGEST = 2**31 - 1  # the batch is an int in C


class NeedsFixedBatch(Exception):
    """The graph cannot be written for more batches than one."""


class FreeBatch:
    def __init__(self, typical: int) -> None:
        """The graph's decisions are taken as at the `typical` batch."""
        self.typical = typical
        self._least, self._most = 1, _LARGEST

    @property
    def bounds(self) -> Range:
        return Range(self._least, min(self._most, limits.LAUNCH_ELEMENTS) if self._most < _LARGEST else None)

    def narrow(self, holds: Callable[[int, int], bool]) -> None:
        """To the batches around the typical one for which something holds, from a first to a last."""
        if holds(self._least, self._most):
            return
        above, below = range(self.typical + 1, self._most + 1), range(self.typical - 1, self._least - 1, -1)
        self._most = self.typical + bisect_left(above, True, key=lambda last: not holds(self.typical, last))
        self._least = self.typical - bisect_left(below, True, key=lambda first: not holds(first, self._most))
        if self._least == self._most:
            raise NeedsFixedBatch

    def settle(self, size: Size | int) -> int:
        """Its value, which it keeps within the bounds from now on."""
        if not isinstance(size, Size):
            return size

        def is_constant(first: int, last: int) -> bool:
            least, most = size.given(batch=Size.named(str(BATCH), first, last)).bounds
            return least == most

        self.narrow(is_constant)
        return size(batch=self.typical)

    def less(self, left: Size | int, right: Size | int) -> bool:
        return bool(self.settle(minimum(maximum(Size.of(right) - left, 0), 1)))

    def equal(self, left: Size | int, right: Size | int) -> bool:
        return not (self.less(left, right) or self.less(right, left))
