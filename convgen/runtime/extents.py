"""From the shapes of a call's inputs to what the call needs, with every promise and rule checked."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from convgen.errors import SpecError
from convgen.ir.named_sizes import Values
from convgen.ir.shapes import Shape, ceil_div, is_open, strides_of
from convgen.program.records import Program, Region, per_sample
from convgen.runtime.formulas import Formulas, tuple_of


class Extents(NamedTuple):
    sizes: tuple[int, ...]  # the batch, and then each named size
    max_batch: int
    workspace_bytes: int
    # Of the inputs, and then the outputs.
    shapes: tuple[Shape, ...]
    strides: tuple[Shape, ...]  # in elements
    # Of every edge.
    bytes: tuple[int, ...]
    sample_bytes: tuple[int, ...]  # 0 for a sum over the batch


class ExtentFinder:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._formulas = _formulas_of(program)
        places = {
            str(size): (name, axis)
            for name, region in program.inputs.items()
            for axis, size in enumerate(region.shape)
            if is_open(size)
        }
        self._places = [places[each.name] for each in program.sizes]

    def at(self, *sizes: int) -> Extents:
        """From a batch, and named sizes that are known to be allowed."""
        extents = self._formulas(*sizes)
        assert extents
        return extents

    def find(self, shapes: Mapping[str, Shape]) -> Extents | None:
        """None if the program does not take such inputs. The batch's bounds are for its caller to keep."""
        program = self._program
        try:
            given = tuple([shapes[name] for name in program.inputs])
            batch = 1 if program.fixed_batch else given[0][0]
            named = [shapes[name][axis] for name, axis in self._places]
        except LookupError:
            return None
        extents = self._formulas(batch, *named)
        return extents if extents and extents.shapes[: len(shapes)] == given else None

    def require(self, shapes: Mapping[str, Shape]) -> Extents:
        """Kernels trust their sizes, so any other input is refused."""
        if extents := self.find(shapes):
            return extents
        # The slow way says what is wrong.
        program = self._program.at(self._program.sizes_in(shapes))
        batch = (*next(iter(shapes.values())), 1)[0]
        if program.sums_batch and not batch:
            raise SpecError(f"{program.name} sums over the batch, so it needs one sample or more")
        for name, region in program.inputs.items():
            if shapes[name] != (wanted := program.shape_of(region, batch)):
                raise SpecError(f"the input {name!r} has the shape {shapes[name]}; give {wanted}")
        raise AssertionError(f"{program.name} takes {shapes} after all")

    def within(self, room: int, extents: Extents) -> Extents:
        """The same call in even chunks, in which the samples after the first take `room` bytes at most."""
        batch, *named = extents.sizes
        chunks = ceil_div(extents.workspace_bytes - self.at(1, *named).workspace_bytes, room)
        if chunks <= 1:
            return extents
        chunk = ceil_div(min(batch, extents.max_batch), chunks)
        return extents._replace(max_batch=chunk, workspace_bytes=self.at(chunk, *named).workspace_bytes)

    def values_of(self, extents: Extents) -> Values:
        return dict(zip(self._program.sizes.typical, extents.sizes[1:], strict=True))


def _formulas_of(program: Program) -> Callable[..., Extents | None]:
    """It gives None for sizes that break a promise or a rule."""
    formulas = Formulas()
    sizes = [batch := formulas.parameter()]
    if program.sums_batch:
        formulas.require(batch)
    for each in program.sizes:
        sizes.append(value := formulas.parameter())
        formulas.define(each.name, value)
        formulas.require(f"{each.least} <= {value} <= {each.most}")
        formulas.require(f"{value} % {each.multiple_of} == 0")
    for rule in program.sizes.rules:
        formulas.require(f"{formulas.of(rule.left)} {rule.relation} {formulas.of(rule.right)}")
    for rule in program.sizes.batch_limits:
        formulas.require(f"{batch} <= {formulas.of(rule.right)}")
    max_batch = formulas.of(program.max_batch)
    formulas.define("batch", formulas.let(f"min({batch}, {max_batch})"))

    def shape(region: Region) -> str:
        axes = list(map(formulas.of, region.shape))
        return tuple_of([batch, *axes[1:]] if program.follows_batch(region) else axes)

    def strides(region: Region) -> str:
        return tuple_of(map(formulas.of, strides_of(region.shape, program.layout.order(len(region.shape)))))

    edges = (*program.inputs.values(), *program.outputs.values())
    buffers = [program.buffers[edge].size for edge in program.edges]
    steps = [formulas.of(per_sample(size)) for size in buffers]
    fields = (
        tuple_of(sizes),
        max_batch,
        formulas.of(program.workspace),
        tuple_of(map(shape, edges)),
        tuple_of(map(strides, edges)),
        tuple_of(
            str(size) if size.is_constant else f"{batch} * {step}"
            for size, step in zip(buffers, steps, strict=True)
        ),
        tuple_of(steps),
    )
    return formulas.function(f"Extents{tuple_of(fields)}", Extents=Extents)
