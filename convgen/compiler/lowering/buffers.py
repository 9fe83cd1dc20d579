"""The buffers that a program's launches point into."""

from collections.abc import Iterable
from dataclasses import dataclass

from convgen.base import limits
from convgen.compiler.lowering.workspace import Lifetime, assign_offsets, in_net_sizes, largest_of
from convgen.errors import SpecError
from convgen.ir.dtypes import DType
from convgen.ir.graph import Graph
from convgen.ir.named_sizes import Rule
from convgen.ir.open_extents import typical
from convgen.ir.shapes import extent, larger, least, round_up
from convgen.ir.size import BATCH, Size
from convgen.ir.views import Slice
from convgen.kernels.core.family import Memory
from convgen.kernels.core.tensor import Scratch, Tensor
from convgen.program.records import ALIGNMENT, Buffer, Packed, Pointer, Role


@dataclass
class _Entry:
    name: str
    role: Role
    dtype: DType
    elements: int  # with a fixed batch, in all
    per_sample: bool
    first_group: int
    last_group: int

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.bytes

    @property
    def slot(self) -> int:
        return round_up(in_net_sizes(self.bytes), ALIGNMENT)


class Buffers:
    """Names memory as launches ask for it, and lays it out at the end."""

    def __init__(
        self, graph: Graph, tensors: dict[str, Tensor], inputs: Iterable[str], outputs: Iterable[str]
    ) -> None:
        self._graph, self._tensors = graph, tensors
        self._entries: dict[object, _Entry] = {}
        self.group = 0  # the one that is being lowered
        for role, names in ((Role.INPUT, inputs), (Role.OUTPUT, outputs)):
            for name in names:
                self._touch(name, role, tensors[name].dtype, self._elements_of(name))

    def pointer(self, memory: Memory, samples: int = 1) -> Pointer:
        storage = memory.storage if isinstance(memory, Tensor) else memory
        if isinstance(storage, Packed):
            name = self._touch(storage, Role.WEIGHTS, storage.dtype, storage.recipe.size)
        elif isinstance(storage, Scratch):
            if (elements := least(storage.elements(samples))) > 2 * limits.LAUNCH_ELEMENTS:
                raise SpecError(f"a kernel needs {elements:,} partial results, and the limit is 2^31")
            role = Role.CARRIED if storage.carried else Role.ZEROED if storage.zeroed else Role.WORKSPACE
            name = self._touch((self.group, storage), role, storage.dtype, storage.elements(samples))
        else:
            role = Role.CARRIED if storage in self._graph.unbatched else Role.WORKSPACE
            name = self._touch(storage, role, self._tensors[storage].dtype, self._elements_of(storage))
        return Pointer(name, memory.offset * memory.dtype.bytes if isinstance(memory, Tensor) else 0)

    def weights(self) -> dict[str, Packed]:
        return {entry.name: key for key, entry in self._entries.items() if isinstance(key, Packed)}

    def max_batch(self) -> int:
        return 1 if self._graph.fixed_batch else larger(limits.LAUNCH_ELEMENTS // self._largest(), 1)

    def rules(self) -> list[Rule]:
        """With fixed sizes, the spec was held to this limit."""
        spans = {Size.of(self._largest()): "a sample's buffers must fit 32-bit indices"}
        for node in self._graph:
            # Where a call leaves it one cell, its stride can reach far past its buffer.
            if isinstance(node.op, Slice) and abs(node.op.step) > 1:
                stride = self._tensors[node.name].strides[node.op.axis]
                span = Size.of(in_net_sizes(stride if typical(stride) > 0 else -stride))
                spans.setdefault(span, "a slice's step must fit 32-bit indices")
        limit = Size.of(limits.LAUNCH_ELEMENTS)
        return [Rule(span, "<=", limit, why) for span, why in spans.items() if span.is_open]

    def lay_out(self) -> tuple[dict[str, Buffer], Size | None]:
        """Each buffer, and the end of the last slot where the workspace has slots."""
        offsets: dict[str, int] = {}
        ends = {Role.WEIGHTS: 0, Role.CARRIED: 0, Role.ZEROED: 0}
        for entry in self._entries.values():
            if entry.role in ends:
                offsets[entry.name] = ends[entry.role]
                ends[entry.role] += entry.slot
        lifetimes = {
            entry.name: Lifetime(entry.bytes, range(entry.first_group, entry.last_group + 1))
            for entry in self._entries.values()
            if entry.role is Role.WORKSPACE
        }
        shared, end = assign_offsets(lifetimes)
        offsets |= {name: ends[Role.ZEROED] + offset for name, offset in shared.items()}

        def buffer(entry: _Entry) -> Buffer:
            copies = BATCH if entry.per_sample else Size.of(1)
            size, offset = copies * in_net_sizes(entry.bytes), copies * offsets.get(entry.name, 0)
            start = ends[Role.CARRIED] if entry.role in (Role.ZEROED, Role.WORKSPACE) else 0
            return Buffer(entry.name, entry.role, size, offset + start, entry.last_group)

        buffers = {entry.name: buffer(entry) for entry in self._entries.values()}
        return buffers, None if end is None else BATCH * (ends[Role.ZEROED] + end) + ends[Role.CARRIED]

    def _largest(self) -> int:
        return largest_of([entry.elements for entry in self._entries.values() if entry.per_sample] or [1])

    def _elements_of(self, node: str) -> int:
        tensor = self._tensors[node]
        return tensor.strides[0] * (1 if self._graph.follows_batch(node) else tensor.shape[0])

    def _touch(self, key: object, role: Role, dtype: DType, elements: int) -> str:
        if key not in self._entries:
            name = f"{role}{len(self._entries)}"
            per_sample = role not in (Role.WEIGHTS, Role.CARRIED) and key not in self._graph.unbatched
            self._entries[key] = _Entry(
                name, role, dtype, extent(elements), per_sample, self.group, self.group
            )
        self._entries[key].last_group = self.group
        return self._entries[key].name
