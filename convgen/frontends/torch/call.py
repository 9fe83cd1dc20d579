"""A call of an ATen op as its converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from convgen.errors import SpecError
from convgen.frontends.importing.extents import Extents
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.importing.writer import SpecWriter
from convgen.ir.dtypes import Array

TRAINING = "training mode is not supported; call eval() on the module"


@dataclass(frozen=True)
class Call:
    writer: SpecWriter
    op: str  # without its overload
    shapes: Sequence[Extents]  # of its results, as PyTorch worked them out
    traced: Sequence[Any]  # PyTorch's stand-ins for its tensor arguments, with their devices and strides

    @property
    def shape(self) -> Extents:
        return self.shapes[0]


# Takes the call, and then every argument in the op's schema, in order.
Convert = Callable[..., Value | Sequence[Value]]
ConvertT = TypeVar("ConvertT", bound=Convert)

CONVERTERS: dict[str, Convert] = {}
TAKE_SIZES: set[str] = (
    set()
)  # these take symbols for the sizes in their arguments; the others get them settled


def converts(ops: str, symbolic: bool = False) -> Callable[[ConvertT], ConvertT]:
    """`ops` are names with spaces between, each with its overload unless that is `default`."""

    def register(convert: ConvertT) -> ConvertT:
        CONVERTERS.update(dict.fromkeys(ops.split(), convert))
        TAKE_SIZES.update(ops.split() if symbolic else ())
        return convert

    return register


def each_rank(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


def weight(value: Value) -> Array:
    if isinstance(value, Tensor):
        raise SpecError("its weights must be parameters or buffers, or follow from those alone")
    return value


def optional_weight(value: Value | None) -> Array | None:
    return None if value is None else weight(value)
