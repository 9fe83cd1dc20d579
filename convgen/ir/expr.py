"""Elementwise arithmetic, as a DAG. A node applies one to its op's result, `X`, before it rounds.

Equal calls are one object, and every walk visits each once, without recursion. So sharing costs nothing.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from convgen.ir.weight import Weight

T = TypeVar("T")

ARITHMETIC = ("add", "sub", "mul", "div")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# These give 1 or 0, and `where` takes any number but 0 as true.
CONDITIONS = (*COMPARISONS, "and", "or", "not")

ROUNDINGS = ("floor", "ceil", "round", "trunc")
DIVISIONS = (
    "floor_divide",
    "remainder",
    "fmod",
)  # a remainder has the divisor's sign, and fmod the dividend's
LOGARITHMS = ("log", "log2", "log10", "log1p")
TRIGONOMETRIC = ("sin", "cos", "tan", "asin", "acos", "atan")
HYPERBOLIC = tuple(f"{name}h" for name in TRIGONOMETRIC)
# They work on int64, which a float becomes as in a cast.
BITWISE = tuple(f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift"))

# Only passes make these: the nearest float8, and a `round` that need be right only for small numbers.
OF_PASSES = ("round_float8", "round_small")

# Each has a formula in CUDA and a rule in the oracle. Activations are made of them.
PRIMITIVES = {
    **dict.fromkeys((*ARITHMETIC, *DIVISIONS, "pow", "atan2", "hypot", "copysign"), ("a", "b")),
    **dict.fromkeys(("minimum", "maximum", *COMPARISONS, "and", "or", *BITWISE), ("a", "b")),
    **dict.fromkeys(("neg", "not", "abs", "sign", *ROUNDINGS, "sqrt", "rsqrt"), ("x",)),
    **dict.fromkeys(("exp", "expm1", *LOGARITHMS, "erf", "erfc"), ("x",)),
    **dict.fromkeys((*TRIGONOMETRIC, *HYPERBOLIC), ("x",)),
    **dict.fromkeys(OF_PASSES, ("x",)),
    "where": ("condition", "a", "b"),
    "prelu": ("x", "slope"),
}

# How functions behave, for those who must know what to expect of a result.
JUMPS = (*CONDITIONS, "where", "sign", "copysign", "atan2", *ROUNDINGS, *DIVISIONS, *BITWISE)
# Of finite numbers, these may give a NaN,
PARTIAL = ("sqrt", "rsqrt", "pow", *LOGARITHMS, *DIVISIONS, "asin", "acos", "acosh", "atanh")
# these have no limit near some of them,
POLES = ("div", "floor_divide", "pow", "rsqrt", *LOGARITHMS, "tan", "atanh")
# and these soon pass any type's range.
EXPONENTIALS = ("exp", "expm1", "sinh", "cosh", "bitwise_left_shift")


class Expr:
    """A call, or a leaf of any other subclass."""

    def __bool__(self) -> bool:
        """Whether it does anything."""
        return self != X

    def __getstate__(self) -> dict[str, object]:
        """Without the cached properties, which hold the expression itself."""
        return {name: value for name, value in vars(self).items() if not hasattr(Expr, name)}

    @cached_property
    def calls(self) -> tuple["Call", ...]:
        """Each once, and after those that it reads."""
        done: dict[Call, None] = {}
        pending = [self] if isinstance(self, Call) else []
        while pending:
            if waiting := [a for a in pending[-1].arguments if isinstance(a, Call) and a not in done]:
                pending.append(waiting[0])
            else:
                done[pending.pop()] = None
        return tuple(done)

    @cached_property
    def uses(self) -> Counter["Expr"]:
        """How often each part is read. The whole counts once."""
        return Counter([*(argument for call in self.calls for argument in call.arguments), self])

    @cached_property
    def trunk(self) -> tuple["Expr", ...]:
        """`X`, and the calls that every way from it to the result passes. Each can replace the last."""
        unread, trunk = self.uses.copy(), list[Expr]([X])
        live = set(trunk)
        for call in self.calls:
            unread.subtract(call.arguments)
            if not live.isdisjoint(call.arguments):
                live = {part for part in live if unread[part]} | {call}
                trunk += [call] * (len(live) == 1)
        return tuple(trunk)

    def leaves(self, kind: type[T]) -> list[T]:
        """In the order in which the calls first read them."""
        return [part for part in self.uses if isinstance(part, kind)]

    def fold(self, of_leaf: Callable[[Any], T], of_call: Callable[["Call", list[T]], T]) -> T:
        """A value for each part, from those of its arguments. Each is dropped after its last use."""
        unread, values = self.uses.copy(), dict[Expr, T]()

        def take(part: Expr) -> T:
            if part not in values:
                values[part] = of_leaf(part)
            unread[part] -= 1
            return values[part] if unread[part] else values.pop(part)

        for call in self.calls:
            values[call] = of_call(call, [take(argument) for argument in call.arguments])
        return take(self)

    def substitute(self, leaves: Mapping[Any, "Expr"]) -> "Expr":
        if all(leaves.get(part, part) is part for part in self.uses):
            return self
        return self.fold(lambda leaf: leaves.get(leaf, leaf), lambda old, new: call(old.function, *new))

    def then(self, later: "Expr") -> "Expr":
        return later.substitute({X: self})


@dataclass(frozen=True)
class Variable(Expr):
    name: str


X = Variable("x")


@dataclass(frozen=True, eq=False)
class Number(Expr):
    """Unlike floats, two NaNs are equal, and the two zeros are not."""

    value: float

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Operand(Expr):
    """A node's name, or a weight of the result's rank. It broadcasts."""

    source: str | Weight


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expr):
    """Of a primitive or an activation. Only `call` makes one."""

    function: str
    arguments: tuple[Expr, ...]

    def __repr__(self) -> str:
        return "; ".join(f"%{i} = {name}{arguments}" for i, (name, arguments) in enumerate(self._listing()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_listing, (self._listing(),)

    def _listing(self) -> list[tuple[str, list[Expr | int]]]:
        """An earlier call is given by its place."""
        places: dict[Expr, int] = {each: place for place, each in enumerate(self.calls)}
        return [(each.function, [places.get(a, a) for a in each.arguments]) for each in self.calls]


_CALLS: WeakValueDictionary[object, Call] = WeakValueDictionary()


def call(function: str, *arguments: Expr | float) -> Call:
    parts = tuple(each if isinstance(each, Expr) else Number(float(each)) for each in arguments)
    return _CALLS.setdefault((function, parts), Call(function, parts))


def _from_listing(listing: list[tuple[str, list[Expr | int]]]) -> Call:
    made: list[Call] = []
    for function, arguments in listing:
        made.append(call(function, *(made[a] if isinstance(a, int) else a for a in arguments)))
    return made[-1]
