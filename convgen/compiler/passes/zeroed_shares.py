"""What may follow a softmax inside attention: steps that leave each share as it is, or make it zero."""

from dataclasses import dataclass, replace
from math import inf

from convgen.ir.expr import Call, Expr, Number, X, call

_ZERO = Number(0.0)


@dataclass(frozen=True)
class Zeroing:
    nans: bool = False
    masked_rows: bool = False  # whose scores are all minus infinity
    gate: Expr = X  # by conditions that read no share


def zeroing_of(epilogue: Expr, is_masked_row: Expr | None) -> Zeroing | None:
    """None if the epilogue does anything else."""
    shares: dict[Expr, Zeroing] = {X: Zeroing()}
    never = set[Expr]()  # tests that only an infinity passes, which no share is

    def of_where(test: Expr, chosen: Expr, other: Expr) -> Zeroing | None:
        if other in shares and test in never:
            return shares[other]
        if _ZERO not in (chosen, other) or not (before := shares.get(chosen) or shares.get(other)):
            return None
        if other in shares and test == is_masked_row:
            return replace(before, masked_rows=True)
        if other in shares and test in (call("ne", X, X), call("ne", other, other)):
            return replace(before, nans=True)
        if X in test.uses or is_masked_row in test.uses:
            return None
        sides = (before.gate if side in shares else side for side in (chosen, other))
        return replace(before, gate=call("where", test, *sides))

    for step in epilogue.calls:
        match step:
            case Call("eq", (Call("abs", (x,)) | x, Number(limit))) if x in shares and abs(limit) == inf:
                never.add(step)
            case Call("and", tests) if not never.isdisjoint(tests):
                never.add(step)
            case Call("where", arguments) if found := of_where(*arguments):
                shares[step] = found
    return shares.get(epilogue)
