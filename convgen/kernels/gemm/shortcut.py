"""Two convolutions whose results meet in one epilogue. A projected shortcut is the usual case.

Floats are added, as one sum. Eight-bit sums each have a scale, so the first one's result is *carried*:
it waits in registers, as it would be stored, while the second is summed.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Any

from convgen.ir.conv import Conv
from convgen.ir.expr import Call, Expr, Number, Variable, X, call
from convgen.kernels.core.task import Task

_SUM = Variable("sum")
_CARRIED = Variable("carried")


def joined(task: Task[Any]) -> Task[Any] | None:
    """The second stage, with an epilogue that needs no memory for the first. None if there is no such."""
    first, second, *others = task.stages
    alike = (first.dtype, first.output.shape) == (second.dtype, second.output.shape)
    plain = all(isinstance(stage.op, Conv) and not stage.prologue for stage in task.stages)
    shortcuts = [load for load in second.loads if (1, load.name, 0) in task.links]
    if others or first.stored or not (alike and plain and len(shortcuts) == len(task.links) == 1):
        return None
    if task.in_eight_bits:
        carrying = replace(second, epilogue=second.epilogue.substitute({shortcuts[0]: _CARRIED}))
        return carrying if first.op.weight_dtype is second.op.weight_dtype else None
    if first.output.dtype is not second.output.dtype:
        return None
    products = (X, shortcuts[0])
    if (first_terms := _terms_beside(first.epilogue, X)) is None:
        return None
    for joint in second.epilogue.calls:
        if (terms := _terms_beside(joint, *products)) is not None:
            after = _with_sum_for(second.epilogue, joint)
            if any(product in after.uses for product in products):
                return None
            total = reduce(partial(call, "add"), [X, *first_terms, *terms])
            return replace(second, epilogue=after.substitute({_SUM: total}))
    return None


def _terms_beside(expr: Expr, *leaves: Expr) -> list[Expr] | None:
    """The tensors' terms that it adds to the leaves. None unless it just adds each leaf, once."""

    def reads_leaf(part: Expr) -> bool:
        return any(leaf in part.uses for leaf in leaves)

    def terms_of(part: Expr) -> list[Expr]:
        if isinstance(part, Call) and part.function == "add" and reads_leaf(part):
            return [term for argument in part.arguments for term in terms_of(argument)]
        return [part]

    terms = terms_of(expr)
    others = [term for term in terms if term not in leaves]
    once = all(terms.count(leaf) == 1 for leaf in leaves)
    return others if once and not any(reads_leaf(t) or isinstance(t, Number) for t in others) else None


def _with_sum_for(expr: Expr, joint: Call) -> Expr:
    return expr.fold(lambda leaf: leaf, lambda old, new: _SUM if old is joint else call(old.function, *new))
