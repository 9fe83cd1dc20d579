"""One error for all that a graph holds and convgen does not take."""

from collections.abc import Mapping, Sequence

from convgen.errors import SpecError
from convgen.ir.size import Undecided

# What a converter raises when a node's sizes, axes or ranks contradict each other, or it needs a number
# where there is a symbol.
MALFORMED = (ValueError, IndexError, TypeError, ArithmeticError, Undecided)
UNSUPPORTED = "this op is not supported"
_NAMES = 20


class TooLarge(SpecError):
    """Ends the walk over a graph at once."""


def refuse(refusals: Mapping[tuple[str, str], Sequence[str]], remedy: str) -> None:
    """`refusals` has the names of the nodes, for each op and reason."""
    lines = [f"  {op!r:.80}: {reason} (at {_some(names)})" for (op, reason), names in refusals.items()]
    if lines:
        raise SpecError("\n".join(["convgen cannot take these nodes:", *lines, remedy]))


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES} more" if len(names) > _NAMES else ""
    return ", ".join(f"{name!r:.120}" for name in names[:_NAMES]) + more
