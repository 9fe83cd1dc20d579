"""All the parameters of a program's launches as one block of memory, which one generated function fills.

The driver takes a pointer to each parameter. So a value that many launches share lies in the block once.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from convgen.ir.size import Size
from convgen.program.records import Argument, Divisor, Pointer, Program, Role, TensorMap
from convgen.runtime.formulas import Formulas, tuple_of
from convgen.runtime.gpu.tensor_maps import geometry_of


@dataclass(frozen=True)
class MapPlace:
    """Where the block holds what a tensor map is encoded from."""

    base: int
    geometry: int
    tensor_map: TensorMap[None]
    is_constant: bool = field(compare=False)


Place = int | MapPlace  # an int counts bytes into the block


class ParameterLayout:
    """`fill(block, workspace, *edges, batch, *sizes, chunk_start)` also gives the grids, and what to clear.

    `edges` and `weights` name the buffers of the inputs and outputs, and give the addresses of the weights'.
    """

    def __init__(
        self, program: Program, edges: Sequence[str], weights: Mapping[str, int], sm_count: int
    ) -> None:
        self._program, self._weights = program, weights
        self._formulas = formulas = Formulas()
        block, self._workspace = formulas.parameter(), formulas.parameter()
        self._edges = {name: formulas.parameter() for name in edges}
        for name in ("batch", *program.sizes.typical, "chunk_start"):
            formulas.define(name, formulas.parameter())
        formulas.define("sm_count", str(sm_count))

        self.size = 0  # of the block
        self.edge_at: dict[int, int] = {}  # the input or output that the pointer at a place points into
        self._records: dict[tuple[str, tuple[str, ...]], int] = {}
        self.places = [list(map(self._place_of, launch.arguments)) for launch in program.launches]

        # Each record starts on 8 bytes.
        pack = struct.Struct("".join(f"{form}0Q" for form, _ in self._records)).pack_into
        formulas.let(f"pack{tuple_of([block, '0', *(text for _, texts in self._records for text in texts)])}")
        grids = tuple_of(formulas.of(launch.grid) for launch in program.launches)
        result = f"{grids}, {program.carried_bytes}, {formulas.of(program.zeroed)}"
        self.fill = formulas.function(result, pack=pack, fields=Divisor.fields)

    def _place_of(self, argument: Argument) -> Place:
        formulas = self._formulas
        if isinstance(argument, Size):
            return self._record("i", [formulas.of(argument)])
        if isinstance(argument, Divisor):
            fields = formulas.let(f"fields({formulas.of(argument.divisor)})")
            return self._record("iII", (f"{fields}[{index}]" for index in range(3)))
        if isinstance(argument, Pointer):
            return self._pointer(argument)
        form, geometry = geometry_of(argument, argument.sizes)
        return MapPlace(
            self._pointer(argument.base),
            self._record(form, map(formulas.of, geometry)),
            replace(argument, base=None),  # type: ignore[arg-type]
            argument.base.buffer in self._weights
            and all(Size.of(each).is_constant for each in (argument.base.offset, *geometry)),
        )

    def _pointer(self, pointer: Pointer) -> int:
        formulas, buffer = self._formulas, self._program.buffers[pointer.buffer]
        if buffer.role is Role.WEIGHTS:
            return self._record("Q", [formulas.of(self._weights[buffer.name] + pointer.offset)])
        edge = self._edges.get(buffer.name)
        offset = formulas.of(pointer.offset if edge else buffer.offset + pointer.offset)
        place = self._record("Q", [formulas.let(f"{edge or self._workspace} + {offset}")])
        if edge:
            self.edge_at[place] = list(self._edges).index(buffer.name)
        return place

    def _record(self, form: str, texts: Iterable[str]) -> int:
        if (key := (form, tuple(texts))) not in self._records:
            self._records[key] = self.size
            self.size += struct.calcsize(f"{form}0Q")
        return self._records[key]
