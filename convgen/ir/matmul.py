"""Products of computed matrices. The last two axes hold a matrix, and the others are its *stack*."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from convgen.errors import SpecError
from convgen.ir.dtypes import DType
from convgen.ir.expr import Call, Expr, Number, Operand, X
from convgen.ir.op import Op
from convgen.ir.shapes import Shape, show, smaller


@dataclass(frozen=True)
class Matmul(Op):
    """The stacks broadcast."""

    dtype: DType  # of its operands

    def output_shape(self, *inputs: Shape) -> Shape:
        left, right = inputs
        stack = _common_stack(left, right)
        if not stack or left[-1] != right[-2]:
            raise SpecError(
                f"cannot multiply {show(left)} by {show(right)}; give [N, ..., m, k] and [N, ..., k, n]"
            )
        return (*stack, left[-2], right[-1])

    def operand_type(self, place: int) -> DType | None:
        return None if self.dtype is DType.FLOAT32 else self.dtype

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        return prod(output) * inputs[0][-1]


@dataclass(frozen=True)
class Attention(Op):
    """softmax(scores) @ values. It reads queries, keys, values, and then the operands of its expressions.

    The last axis of the stack counts heads. Adjacent ones may share their keys and values.
    """

    dtype: DType  # of queries, keys and values
    scores: Expr  # of X, which is queries @ keys.T. It scales and masks, and reads an input as `at(place)`
    causal: bool = False  # query i sees only keys 0 to i
    # The rows whose softmax is zeros in place of NaN: those of nothing but minus infinity, or every such row.
    zeroed_rows: Literal["none", "masked", "all"] = "masked"
    transposed: bool = False  # its result has a column for each query
    gate: Expr = X  # of each share. It gives that or zero, by conditions on the operands

    @staticmethod
    def at(place: int) -> Operand:
        return Operand(str(place))

    @property
    def scale(self) -> float | None:
        """If all that happens to the scores is a factor that keeps their order."""
        match self.scores:
            case Call("mul", (x, Number(factor))) if x == X and 1e-30 < factor < 1e30:
                return factor
        return None

    def output_shape(self, *inputs: Shape) -> Shape:
        *stack, queries, _ = self.scores_shape(*inputs)
        return (*stack, inputs[2][-1], queries) if self.transposed else (*stack, queries, inputs[2][-1])

    def scores_shape(self, *inputs: Shape) -> Shape:
        queries, keys, values, *operands = inputs
        stack = _common_stack(queries, _for_each_head(keys, queries), _for_each_head(values, queries))
        if not stack or queries[-1] != keys[-1] or keys[-2] != values[-2]:
            raise SpecError(
                f"queries of {show(queries)} do not suit keys of {show(keys)} and values of {show(values)}; "
                "give [N, ..., L, E], [N, ..., S, E] and [N, ..., S, Ev], whose heads divide the queries'"
            )
        shape = (*stack, queries[-2], keys[-2])
        for operand in operands:
            stack = _common_stack(shape, operand)
            if not stack or any(a not in (1, b) for a, b in zip(operand[-2:], shape[-2:], strict=True)):
                raise SpecError(
                    f"a mask of {show(operand)} does not suit scores of {show(shape)}; give it as many axes, "
                    "each equal or 1"
                )
            shape = (*stack, *shape[-2:])
        return shape

    def operand_type(self, place: int) -> DType | None:
        return self.dtype if place < 3 else None

    def multiply_adds(self, output: Shape, *inputs: Shape) -> int:
        """A causal mask counts for the half of a square that it hides."""
        *stack, queries, keys = self.scores_shape(*inputs)
        side = smaller(queries, keys)
        pairs = side * (side + 1) // 2 + (queries - side) * keys if self.causal else queries * keys
        return prod(stack) * pairs * (inputs[0][-1] + inputs[2][-1])

    def __str__(self) -> str:
        return "causal attention" if self.causal else "attention"


def _common_stack(*shapes: Shape) -> Shape:
    """Empty if they do not broadcast."""
    if len(set(map(len, shapes))) > 1:
        return ()
    sizes = [set(axis) - {1} or {1} for axis in zip(*(shape[:-2] for shape in shapes), strict=True)]
    return () if any(len(each) > 1 for each in sizes) else tuple(each.pop() for each in sizes)


def _for_each_head(shared: Shape, queries: Shape) -> Shape:
    if len(shared) == len(queries) > 3 and queries[-3] % shared[-3] == 0:
        return (*shared[:-3], queries[-3], *shared[-2:])
    return shared
