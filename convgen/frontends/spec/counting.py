"""Whole numbers in a row. With named sizes, a net gets its positions and its sizes as values this way."""

from dataclasses import replace

from convgen.frontends.spec.layer import Layer, Scope
from convgen.frontends.spec.tables import BadKey, Length
from convgen.ir.dtypes import DType
from convgen.ir.graph import Node
from convgen.ir.op import Arange, Constant, Elementwise
from convgen.ir.shapes import extent
from convgen.ir.weight import Weight


class ArangeLayer(Layer):
    arity = range(0, 1)

    start: Length = 0
    stop: Length

    @property
    def result_types(self) -> tuple[DType, ...]:
        return tuple(DType)

    def build(self, scope: Scope) -> Node:
        start, stop = scope.length("start", self.start), scope.length("stop", self.stop)
        if not scope.require(stop, ">=", start + 1, "needs a result that is not empty"):
            raise BadKey("stop", "it must lie above start")
        low, high = DType.INT32.limits
        if not (
            scope.require(start, ">=", int(low), "counts in int32")
            and scope.require(stop, "<=", int(high), "counts in int32")
        ):
            raise BadKey("stop", "the numbers must fit int32")
        whole = replace(scope, dtype=DType.INT32)
        batch = 1 if scope.draft.fixed_batch else scope.draft.batch
        samples = whole.add(Constant(batch, Weight.full((1,), 0)), name=scope.helper_name("samples"))
        op = Arange(start, extent(stop - start))
        if scope.dtype is DType.INT32:
            return scope.add(op, samples)
        numbers = whole.add(op, samples, name=scope.helper_name("integers"))
        return scope.add(Elementwise(numbers.shape), numbers)
