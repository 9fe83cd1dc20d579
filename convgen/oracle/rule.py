"""What the oracle knows about an op: its exact result, and how far float32 arithmetic may stray from it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import singledispatch

import numpy as np

from convgen.ir.dtypes import Array, DType
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Op
from convgen.ir.shapes import Shape
from convgen.ir.weight import Weight
from convgen.oracle.comparison import Expected
from convgen.oracle.rounding import LARGEST_FLOAT32, stored_error

# The value, and a function that gives its bound, so that plain evaluation does not pay for one.
# Where the op's own sums may give specials that the value lacks, the function returns those too.
Result = tuple[Array, Callable[[], Array | Expected]]


@dataclass(frozen=True)
class Context:
    graph: Graph
    node: Node
    batch: int
    checkpoint: Mapping[str, Array]
    rewrites_weights: bool
    may_overflow: bool

    @property
    def shape(self) -> Shape:
        """Of the node's result, at the batch of the given arrays."""
        return (
            (self.batch, *self.node.shape[1:])
            if self.graph.follows_batch(self.node.name)
            else self.node.shape
        )

    def limit(self, largest: float = LARGEST_FLOAT32) -> float:
        """Past this, a number on the way to the result may become an infinity."""
        return largest if self.may_overflow else sys.float_info.max

    def weight(self, weight: Weight) -> Array:
        return weight.evaluate(self.checkpoint)

    def parameter(self, source: Weight | float) -> Expected:
        """A number or a weight that kernels hold in float32."""
        value = self.weight(source) if isinstance(source, Weight) else np.array(source, np.float64)
        return Expected(value, stored_error(value, DType.FLOAT32))


@singledispatch
def rule(op: Op, context: Context, *inputs: Expected) -> Result:
    """Each file of ops registers its own."""
    raise NotImplementedError(f"the oracle has no rule for {op.kind}")


def moved(rearrange: Callable[..., Array], *inputs: Expected) -> Result:
    """The result of an op that does no arithmetic: each element takes its bound along."""
    return rearrange(*(x.value for x in inputs)), lambda: rearrange(*(x.bound for x in inputs))


def exact(value: Array) -> Result:
    """The result of an op that only chooses. It is checked on inputs that are known exactly."""
    return value, lambda: np.zeros(value.shape)
