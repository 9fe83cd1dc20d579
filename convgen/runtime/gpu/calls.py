"""A call with arrays that already lie on a GPU. They are used in place wherever a kernel can read them so."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from convgen.errors import SpecError
from convgen.ir.dtypes import DType
from convgen.ir.shapes import Shape, ceil_div
from convgen.program.records import Strided
from convgen.runtime.extents import Extents
from convgen.runtime.gpu import dlpack
from convgen.runtime.gpu.dlpack import Form
from convgen.runtime.gpu.executor import GpuExecutor
from convgen.runtime.gpu.libraries import Library, library_of
from convgen.runtime.gpu.live import LiveWeights
from convgen.runtime.gpu.streams import follow, handle_of

ALIGNMENT = 16  # the widest access, and what a tensor map needs
_REMEMBERED = 256

# From the inputs' shapes, their GPU and any live weights. It refuses what the net does not take.
ExecutorFinder = Callable[[dict[str, Shape], int, Mapping[str, Strided]], tuple[GpuExecutor, Extents]]


class Calls:
    """Checks each new combination of shapes, strides and types once, and remembers the outcome."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[object, ...], _Call] = OrderedDict()
        # A caller's graph may be replayed at any time, so what it launches stays for as long as this does.
        self.captured: set[GpuExecutor] = set()

    def forget(self) -> None:
        """Lets go of the other executors. The next call of each kind asks for its own again."""
        self._known.clear()

    def run(
        self,
        library: Library,
        inputs: Mapping[str, Any],
        outs: Mapping[str, Any],
        stream: Any,
        find: ExecutorFinder,
        weights_for: Callable[[dict[str, Shape]], Mapping[str, Any]] | None = None,
    ) -> dict[str, Any]:
        chosen = None if stream is None else handle_of(stream)
        arrays = [*inputs.values(), *outs.values()]
        capsules: list[object] = []
        addresses, forms = [], []
        for array in arrays:
            if capsules and library_of(array) is not library:
                name = [*inputs, *outs][len(capsules)]
                raise SpecError(f"{name!r} must be a GPU array of {library.name}, as the first input is")
            try:
                capsules.append(capsule := library.export(array, chosen))
            except (BufferError, RuntimeError) as error:
                raise SpecError(f"{[*inputs, *outs][len(capsules)]!r} cannot be shared: {error}") from None
            address, form = dlpack.read(capsule)
            addresses.append(address)
            forms.append(form)

        key: tuple[object, ...] = (*inputs, *forms, *outs)
        weights = weights_for and weights_for(
            {name: form[2] for name, form in zip(inputs, forms, strict=False)}
        )
        live = LiveWeights(weights, library, forms[0][0], chosen) if weights else None
        if live:
            key += tuple(live.tensors.items())
            addresses += live.addresses
            capsules.append(live)
        call = self._known.get(key)
        if call is None:
            if len(self._known) >= _REMEMBERED:
                with suppress(KeyError):  # another thread may have emptied it
                    self._known.popitem(last=False)
            described, tensors = [Form(*form) for form in forms], live.tensors if live else {}
            call = self._known[key] = _Call(list(inputs), list(outs), described, tensors, find)

        executor = call.executor
        current = library.current_stream(executor.gpu.ordinal)
        scratch: list[Any] = []
        is_ordered = library.orders_reuse and not (live and live.uploads)
        if chosen is None or chosen == current:
            results, captured = call.run(library, arrays, addresses, current, scratch, library.knows_captures)
            if is_ordered and not captured:
                return results
            is_held = is_ordered and library.knows_captures
        else:
            follow(executor.gpu, chosen, current)
            with library.using(chosen, executor.gpu.ordinal):
                results, captured = call.run(library, arrays, addresses, chosen, scratch, False)
            is_held = False
        if captured:
            self.captured.add(executor)
        if not is_held:
            executor.keeper.keep(chosen or current, (arrays, capsules), scratch)
        return results


@dataclass(slots=True)
class _Edge:
    name: str
    form: tuple[Shape, Shape, DType]  # the shape and strides that the kernels take, and the type
    size: int  # in bytes
    given: int | None  # where it is among the call's arrays
    in_layout: bool


class _Call:
    def __init__(
        self,
        inputs: list[str],
        outs: list[str],
        forms: list[Form],
        live: Mapping[str, Strided],
        find: ExecutorFinder,
    ) -> None:
        if len(ordinals := {form.ordinal for form in forms}) > 1:
            raise SpecError(f"the arrays lie on the GPUs {sorted(ordinals)}; move them to one")
        shapes = {name: form.shape for name, form in zip(inputs, forms, strict=False)}
        self.executor, self._extents = executor, extents = find(shapes, ordinals.pop(), live)
        self._batch, program = extents.sizes[0], executor.program
        if outs and len(program.outputs) == 1:  # the plan for these shapes may call it otherwise
            outs = list(program.outputs)
        wanted = zip(extents.shapes, extents.strides, extents.bytes, strict=False)

        def next_edge(name: str, dtype: DType, given: int | None) -> _Edge:
            shape, strides, size = next(wanted)
            is_input = given is not None and given < len(inputs)
            in_layout = given is not None and _in_layout(name, forms[given], shape, strides, dtype, is_input)
            return _Edge(name, (shape, strides, dtype), size, given, in_layout)

        self._inputs = [next_edge(name, x.dtype, inputs.index(name)) for name, x in program.inputs.items()]
        self._outputs = [
            next_edge(name, y.dtype, len(inputs) + outs.index(name) if name in outs else None)
            for name, y in program.outputs.items()
        ]

    def run(
        self,
        library: Library,
        arrays: list[Any],
        addresses: list[int],
        stream: int,
        scratch: list[Any],
        borrows: bool,
    ) -> tuple[dict[str, Any], bool]:
        """The results, and whether the stream is capturing. `scratch` collects the temporary arrays.

        `addresses` has those of the arrays, and then those of any live weights.
        """
        like = arrays[0]
        edges: list[int] = []
        for edge in self._inputs:
            assert edge.given is not None
            address = addresses[edge.given]
            if not edge.in_layout or address % ALIGNMENT:
                converted, address = library.empty(like, *edge.form)
                library.copy(converted, arrays[edge.given])
                scratch.append(converted)
            edges.append(address)

        results, staged = {}, {}
        for edge in self._outputs:
            if edge.given is None:
                results[edge.name], address = library.empty(like, *edge.form)
            else:
                results[edge.name], address = arrays[edge.given], addresses[edge.given]
                if not edge.in_layout or self._overlaps_an_input(edge, address, edges) or address % ALIGNMENT:
                    staged[edge.name], address = library.empty(like, *edge.form)
            edges.append(address)

        edges += addresses[len(arrays) :]

        def borrow(size: int) -> int:
            workspace, start = library.empty(like, (ceil_div(size, 4),), (1,), DType.INT32)
            scratch.append(workspace)
            return start

        captured = self._batch > 0 and self.executor.launch(
            stream, self._extents, edges, borrow if borrows else None
        )
        for name, array in staged.items():
            library.copy(results[name], array)
            scratch.append(array)
        return results, captured

    def _overlaps_an_input(self, out: _Edge, address: int, edges: list[int]) -> bool:
        found = False
        for index, (edge, start) in enumerate(zip(self._inputs + self._outputs, edges, strict=False)):
            if start < address + out.size and address < start + edge.size:
                if index >= len(self._inputs):
                    raise SpecError(f"out: {edge.name!r} and {out.name!r} share memory; give each its own")
                found = True
        return found


def _in_layout(name: str, form: Form, shape: Shape, strides: Shape, dtype: DType, is_input: bool) -> bool:
    """Refuses an array that cannot stand for this tensor at all."""
    subject = f"the input {name!r}" if is_input else f"out for {name!r}"
    if not dlpack.is_type(form.dtype, dtype):
        raise SpecError(
            f"{subject} is {dlpack.type_name(form.dtype)}, and the net takes {dtype.numpy.name}; "
            "an array on a GPU is never cast, so convert it first"
        )
    if form.shape != shape:
        raise SpecError(f"{subject} has the shape {form.shape}; give {shape}")
    if form.strides == strides or 0 in shape:
        return True
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    if not is_input and any(form.strides[axis] == 0 for axis in moving):
        raise SpecError(
            f"{subject} is a broadcast view, whose elements share memory; give an array of its own"
        )
    return all(form.strides[axis] == strides[axis] for axis in moving)
