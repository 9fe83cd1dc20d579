"""Einstein's sums, as transposes, matrix products and sums."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convgen.errors import SpecError
from convgen.frontends.importing import norms, products
from convgen.frontends.importing.elementwise import binary
from convgen.frontends.importing.rearranging import transpose
from convgen.frontends.importing.values import Value
from convgen.frontends.importing.writer import SpecWriter

# A value, with a label for each of its axes. Digits label those of an ellipsis.
Term = tuple[Value, str]


def einsum(writer: SpecWriter, equation: str, operands: Sequence[Value]) -> Value:
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = [_labelled(x, labels) for x, labels in zip(operands, left.split(","), strict=True)]
    every = "".join(labels for _, labels in terms)
    ellipsis = "".join(sorted(set(filter(str.isdigit, every))))
    once = sorted(label for label in every if every.count(label) == 1 and not label.isdigit())
    wanted = right.replace("...", ellipsis) if arrow else ellipsis + "".join(once)

    total, *rest = terms
    while rest:
        term, *rest = rest
        total = _product(writer, total, term, wanted + "".join(labels for _, labels in rest))
    return _ordered(writer, _summed(writer, total, wanted), wanted)


def _labelled(x: Value, labels: str) -> Term:
    labels = labels.replace("...", "0123456789"[10 - (x.ndim - len(labels) + 3) :])
    if len(labels) != x.ndim:
        raise SpecError(f"its equation does not suit an operand of {x.ndim} axes")
    if len(set(labels)) < len(labels):
        raise SpecError("a diagonal is not supported; multiply by an identity matrix, and sum")
    return x, labels


def _summed(writer: SpecWriter, term: Term, needed: str) -> Term:
    x, labels = term
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        x = norms.reduced(writer, "sum", x, axes, keepdim=False)
    return x, "".join(label for label in labels if label in needed)


def _ordered(writer: SpecWriter, term: Term, wanted: str) -> Value:
    """With an axis of one cell for each label that it lacks."""
    x, labels = term
    x = transpose(writer, x, [labels.index(label) for label in wanted if label in labels])
    sizes = iter(x.shape)
    return x.reshape([next(sizes) if label in labels else 1 for label in wanted])


def _product(writer: SpecWriter, left: Term, right: Term, needed: str) -> Term:
    left, right = _summed(writer, left, needed + right[1]), _summed(writer, right, needed + left[1])
    (a, first), (b, second) = left, right
    stack = "".join(label for label in first if label in second and label in needed)
    inner = "".join(label for label in first if label not in needed)
    rows = "".join(label for label in first if label not in second)
    columns = "".join(label for label in second if label not in first)
    ours, theirs = dict(zip(first, a.shape, strict=True)), dict(zip(second, b.shape, strict=True))
    if not inner or writer.dtype.is_integer or any((ours[i] == 1) != (theirs[i] == 1) for i in inner):
        labels = first + columns
        return binary(writer, "mul", _ordered(writer, left, labels), _ordered(writer, right, labels)), labels

    def sizes(of: dict[str, Any], labels: str) -> list[Any]:
        return [of[label] for label in labels]

    # With no stack, the rows keep their axes, so that the batch can stay alone on its own.
    tall = [prod(sizes(ours, rows))] if stack or not rows else sizes(ours, rows)
    a = _ordered(writer, left, stack + rows + inner).reshape((*sizes(ours, stack), *tall, -1))
    b = _ordered(writer, right, stack + inner + columns)
    y = products.matmul(writer, a, b.reshape((*sizes(theirs, stack), -1, prod(sizes(theirs, columns)))))
    shape = (*y.shape[: len(stack)], *sizes(ours, rows), *sizes(theirs, columns))
    return y.reshape(shape), stack + rows + columns
