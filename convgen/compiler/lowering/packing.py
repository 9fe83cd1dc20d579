"""A program that packs its weights itself, at the start of each run, from tensors that the caller holds.

Those tensors become edges, as inputs are, and the packed arrays a part of the workspace. So streams, replays
and captures need to know nothing of weights.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from convgen.emit.expressions import functions
from convgen.emit.helpers import helpers_for
from convgen.emit.recipes import CUDA_TYPES, Function, Recipes
from convgen.emit.render import render
from convgen.ir.dtypes import DType
from convgen.ir.shapes import ceil_div, round_up
from convgen.ir.size import Size
from convgen.program.records import (
    ALIGNMENT,
    PACKING,
    Buffer,
    Group,
    Launch,
    Packed,
    Pointer,
    Program,
    Region,
    Role,
    Strided,
)
from convgen.program.target import target_named

THREADS, BLOCK_CELLS = 256, 4096
MOST_POINTERS = 512  # a kernel's parameters have 4 KB


@dataclass(frozen=True)
class _Array:
    buffer: str
    dtype: DType
    cells: int
    function: Function
    tensors: list[str]  # the buffers that the function reads
    blocks: range


@dataclass
class _Kernel:
    name: str
    tensors: dict[str, str] = field(default_factory=dict)  # their buffers, by their keys
    arrays: list[_Array] = field(default_factory=list)
    blocks: int = 0

    @property
    def launch(self) -> Launch:
        """It waits for all earlier work, and so does the program's own first launch."""
        buffers = (*self.tensors.values(), *(array.buffer for array in self.arrays))
        return Launch(self.name, Size.of(self.blocks), THREADS, 0, tuple(map(Pointer, buffers)), False)


def with_packing(program: Program, tensors: Mapping[str, Strided]) -> tuple[Program, str]:
    """The program, and the text of its new kernels. Its edges end with the tensors, in their order here.

    Arrays that are made from no tensor stay among its `weights`.
    """
    live = {name: each for name, each in program.weights.items() if any(each.recipe.sources())}
    edges = {key: f"{Role.LIVE}{number}" for number, key in enumerate(tensors)}
    recipes = Recipes(tensors)
    kernels = _kernels(live, edges, recipes)
    packing = _group([kernel.launch for kernel in kernels])

    end = Size.of(round_up(program.workspace, ALIGNMENT))  # type: ignore[arg-type]
    buffers = {name: Buffer(name, Role.LIVE, Size.of(0), Size.of(0), 0) for name in edges.values()}
    packed_bytes = 0
    for name, buffer in program.buffers.items():
        buffers[name] = buffer = replace(buffer, last_group=buffer.last_group + 1)
        if name in live:
            buffers[name] = replace(buffer, role=Role.WORKSPACE, offset=end + packed_bytes)
            packed_bytes += round_up(int(buffer.size), ALIGNMENT)
    changed = replace(
        program,
        buffers=buffers,
        weights={name: each for name, each in program.weights.items() if name not in live},
        groups=(packing, *program.groups),
        slots_end=end + packed_bytes,
    )
    return changed, _text(program, kernels, recipes, live.values())


def _kernels(arrays: Mapping[str, Packed], edges: Mapping[str, str], recipes: Recipes) -> list[_Kernel]:
    """As few as their parameters allow."""
    kernels: list[_Kernel] = []
    for name, packed in sorted(arrays.items(), key=lambda item: -item[1].recipe.size):
        if not (cells := packed.recipe.size):
            break
        function = recipes.function(packed.recipe.reshape(cells))
        read = {key: edges[key] for key in function.keys}
        if not kernels or len(kernels[-1].tensors | read) + len(kernels[-1].arrays) >= MOST_POINTERS:
            kernels.append(_Kernel(f"pack_weights_{len(kernels)}"))
        kernel = kernels[-1]
        blocks = range(kernel.blocks, kernel.blocks + ceil_div(cells, BLOCK_CELLS))
        kernel.arrays.append(_Array(name, packed.dtype, cells, function, list(read.values()), blocks))
        kernel.tensors, kernel.blocks = kernel.tensors | read, blocks.stop
    return kernels


def _group(launches: Iterable[Launch]) -> Group:
    nothing = Region(Pointer(""), (0,), (1,), DType.UINT8)
    reason = "the weights may have changed"
    return Group(PACKING, (), "", False, PACKING, {}, reason, nothing, tuple(launches))


def _text(program: Program, kernels: list[_Kernel], recipes: Recipes, arrays: Iterable[Packed]) -> str:
    packed_types = {array.dtype for array in arrays}
    types = {dtype.cuda for dtype in packed_types} | {CUDA_TYPES[t.dtype] for t in recipes.tensors.values()}
    values = {"program": program, "target": target_named(program.arch), "element_types": types}
    text = render(
        "packing.cu.j2",
        threads=THREADS,
        block_cells=BLOCK_CELLS,
        kernels=kernels,
        recipes=recipes,
        cuda_types=CUDA_TYPES,
        packed_types=packed_types,
        **values,
    )
    return f"{helpers_for([text], mma_types=[], functions=functions([]), **values).strip()}\n\n{text}"
