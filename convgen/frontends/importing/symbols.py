"""The batch and the named sizes as symbols, and what keeps a graph's decisions as they were taken.

Where a graph needs a number that depends on a symbol, such as `batch // 4` or `height < 64`, it gets that of
the typical call. The batch's bounds then close in until the number is the same all through them, and the
named sizes are held to a rule.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, cast

from convgen.base import limits
from convgen.ir.named_sizes import NO_NAMES, NamedSizes, Relation, Rule
from convgen.ir.shapes import Range, extent, is_open
from convgen.ir.size import BATCH, Size, maximum, minimum

_LARGEST = 2**31 - 1  # the batch is an int in C


class NeedsFixedBatch(Exception):
    """The graph cannot be written for more batches than one."""


def has_batch(size: Any) -> bool:
    return isinstance(size, Size) and str(BATCH) in size.names


def is_below(left: Size | int, right: Size | int) -> Size:
    """1 if it is, and else 0."""
    return minimum(maximum(Size.of(right) - left, 0), 1)


def magnitude(size: Size | int) -> Size:
    return maximum(size, -size)


class Symbols:
    def __init__(self, batch: int | None = None, sizes: NamedSizes = NO_NAMES) -> None:
        """`batch` is the typical one, or None if it is fixed."""
        self.batch, self.sizes = batch, sizes
        self.extents = {each.name: extent(each.size) for each in sizes}
        self.place = "layer"  # the node that is being read
        self.rules: list[Rule] = []  # that its decisions need
        self.layer_rules: dict[str, list[Rule]] = {}  # that each layer brings, which need no writing down
        self._least, self._most = 1, _LARGEST

    def __bool__(self) -> bool:
        return bool(self.batch or self.sizes)

    @property
    def batches(self) -> Range:
        return Range(self._least, min(self._most, limits.LAUNCH_ELEMENTS) if self._most < _LARGEST else None)

    def typical(self, size: Size | int) -> int:
        return size.typical(batch=self.batch or 1) if isinstance(size, Size) else size

    def settle(self, size: Any) -> int:
        """Its typical value, which it keeps from now on."""
        if not isinstance(size, Size):
            return cast(int, size)

        def is_constant(first: int, last: int) -> bool:
            least, most = size.given(batch=Size.named(str(BATCH), first, last)).bounds
            return least == most

        if has_batch(size):
            self.narrow(is_constant)
        else:
            self._require(size, "==", self.typical(size))
        return self.typical(size)

    def unbatched(self, size: Any) -> Any:
        """As a layer's key can have it: settled, if it depends on the batch."""
        return self.settle(size) if has_batch(size) else extent(size)

    def less(self, left: Size | int, right: Size | int) -> bool:
        gap = _per_sample(Size.of(right) - left)
        is_less = self.typical(gap) > 0
        if has_batch(gap):
            return (
                is_less
                if self._limit_batch(gap - 1 if is_less else -gap)
                else bool(self.settle(is_below(0, gap)))
            )
        left, right = (0, gap) if has_batch(left) or has_batch(right) else (left, right)
        if is_less and is_open(right):
            self._require(right, ">=", left + 1)
        else:
            self._require(left, *(("<=", right - 1) if is_less else (">=", right)))
        return is_less

    def equal(self, left: Size | int, right: Size | int) -> bool:
        gap = _per_sample(Size.of(left) - right)
        if has_batch(gap):
            return not (self.less(left, right) or self.less(right, left))
        left, right = (gap, 0) if has_batch(left) or has_batch(right) else (left, right)
        if self.typical(gap):
            self._require(magnitude(gap), ">=", 1)
        else:
            self._require(left, "==", right)
        return not self.typical(gap)

    def agree(self, left: Size | int, right: Size | int) -> bool:
        """For sizes that have to be equal, where `equal` is for a choice."""
        if left == right or self.typical(left) != self.typical(right) or has_batch(left) != has_batch(right):
            return left == right
        return self.equal(left, right)

    def narrow(self, holds: Callable[[int, int], bool]) -> None:
        """To the batches around the typical one for which something holds, from a first to a last."""
        if holds(self._least, self._most):
            return
        typical = self.batch or 1
        above, below = range(typical + 1, self._most + 1), range(typical - 1, self._least - 1, -1)
        self._most = typical + bisect_left(above, True, key=lambda last: not holds(typical, last))
        self._least = typical - bisect_left(below, True, key=lambda first: not holds(first, self._most))
        if self._least == self._most:
            raise NeedsFixedBatch

    def _limit_batch(self, margin: Size) -> bool:
        """Keeps it from being negative, if it says that all the samples together are small enough."""
        room = margin.given(batch=0)
        each = room - margin.given(batch=1)
        if room.is_open or not each.is_open or self.typical(each) < 1 or margin != room - BATCH * each:
            return False
        self._require(each, ">=", 1)
        self._require(each, "<=", room)
        self._require(BATCH, "<=", room // each)
        return True

    def _require(self, left: Size | int, relation: Relation, right: Size | int) -> None:
        rule = Rule(Size.of(left), relation, Size.of(right), f"{self.place!r:.120} counts on it")
        if not rule.always_holds:
            self.rules.append(rule)


def _per_sample(gap: Size) -> Size:
    """With the same sign, and if possible without the batch."""
    sample = gap.given(batch=1)
    return sample if sample.is_open and gap == BATCH * sample else gap
