"""A net compiled again, for a call that changes a fixed size or leaves the batch's bounds."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from convgen.compiler.lowering.lower import Compilation
from convgen.errors import SpecError
from convgen.ir.shapes import UNBOUNDED, Shape, is_open, show
from convgen.program.records import Program
from convgen.runtime.recent import Recent


class _HasCompilation(Protocol):
    compilation: Compilation


Compiled = TypeVar("Compiled", bound=_HasCompilation)
WrittenShapes = dict[str, tuple[Any, ...]]  # as in a spec: numbers, and the names of sizes
# Compiles the same model for other input shapes.
Specialiser = Callable[[WrittenShapes], Compiled]


def as_written(program: Program, shapes: Mapping[str, Shape] | None = None) -> WrittenShapes:
    """The program's input shapes, or others with the same axes named."""
    written = {}
    for name, region in program.inputs.items():
        axes = zip(region.shape, shapes[name] if shapes else region.shape, strict=True)
        written[name] = tuple(str(own) if is_open(own) else size for own, size in axes)
    return written


class Twins(Generic[Compiled]):
    def __init__(
        self, own: Compilation, specialiser: Specialiser[Compiled] | None, on_change: Callable[[], None]
    ) -> None:
        self._own, self._specialiser, self._on_change = own, specialiser, on_change
        self._lock = threading.Lock()
        self._kept: Recent[Compiled] = Recent()

    def for_shapes(self, shapes: dict[str, Shape]) -> Compiled | None:
        """None if the net itself takes them. What they give its named sizes is not judged here."""
        program = self._own.program
        changed = [name for name, shape in shapes.items() if not program.takes(name, shape)]
        for name in changed:
            shape, wanted = shapes[name], program.inputs[name].shape
            if self._specialiser is None or len(shape) != len(wanted) or _other_channels(shape, wanted):
                raise SpecError(_mismatch(program, name, shape))
        if len({shape[0] for shape in shapes.values()}) > 1 and not program.fixed_batch:
            raise SpecError(f"the inputs differ in batch: {', '.join(map(show, shapes.values()))}")
        if not changed:
            return None
        try:
            with self._lock:
                return self._twin(shapes)
        except SpecError as error:
            complaint = _mismatch(program, changed[0], shapes[changed[0]])
            raise SpecError(f"{complaint}, and does not allow this size: {error}") from None

    def _twin(self, shapes: dict[str, Shape]) -> Compiled:
        """Planned for the net's own batch, unless that plan does not hold for the batch that has come."""

        def serves(twin: Compiled) -> bool:
            return all(twin.compilation.program.takes(name, shape) for name, shape in shapes.items())

        if twin := self._kept.find(serves):
            return twin
        own, wanted = as_written(self._own.program), as_written(self._own.program, shapes)
        usual = {name: (own[name][0], *shape[1:]) for name, shape in wanted.items()}
        if usual not in (own, wanted):
            with suppress(SpecError):
                if serves(twin := self._kept_or_built(usual)):
                    return twin
        return self._kept_or_built(wanted)

    def _kept_or_built(self, shapes: WrittenShapes) -> Compiled:
        if twin := self._kept.get(key := tuple(shapes.values())):
            return twin
        assert self._specialiser
        twin = self._specialiser(shapes)
        own, other = self._own, twin.compilation
        is_named = own.spec.named_outputs or other.spec.named_outputs
        if is_named and list(other.program.outputs) != list(own.program.outputs):
            raise SpecError(f"its outputs would be {list(other.program.outputs)}")
        self._kept.add(key, twin)
        self._on_change()
        return twin


def _other_channels(shape: Shape, wanted: Shape) -> bool:
    return shape[1:2] != wanted[1:2] and not is_open(wanted[1])


def _mismatch(program: Program, name: str, shape: Shape) -> str:
    wanted = program.inputs[name].shape
    sizes = ", ".join([str(wanted[0]) if program.fixed_batch else "batch", *map(str, wanted[1:])])
    bounds = "" if program.batches == UNBOUNDED else f" with {program.batches.of('batch')}"
    note = " (its batch is fixed)" if program.fixed_batch else bounds
    return f"the input {name!r} has the shape {shape}, but {program.name} takes ({sizes}){note}"
