"""The axes that Dynamo left open in a graph's arguments, and the graph as a function of its tensors alone."""

from collections.abc import Sequence
from typing import Any

import torch

from convgen.frontends.torch.autocast import present_autocast
from convgen.frontends.torch.symbols import OpenAxes
from convgen.ir.size import BATCH


class OpenGraph:
    def __init__(self, module: Any, is_weight: Sequence[bool]) -> None:
        """Dynamo passes each open size as an argument of its own, beside the tensor that has it."""
        nodes = module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("example_value") for node in nodes]
        self._module, self._is_tensor = module, list(map(torch.is_tensor, examples))
        self._axes: dict[int, dict[int, str]] = {}
        names: dict[Any, str] = {}
        places: dict[Any, tuple[int, int]] = {}
        for position, example in enumerate(examples):
            sizes = example.shape if self._is_tensor[position] and not is_weight[position] else ()
            for axis, size in enumerate(sizes):
                if isinstance(size, torch.SymInt) and (symbol := size.node.expr).free_symbols:
                    name = names.setdefault(symbol, f"size{len(names)}") if axis else str(BATCH)
                    self._axes.setdefault(position, {})[axis] = name
                    places.setdefault(symbol, (position, axis))
        self._sizes = {
            position: places[example.node.expr]
            for position, example in enumerate(examples)
            if isinstance(example, torch.SymInt) and example.node.expr in places
        }
        # Strides arrive too, and as a rule nothing reads them.
        self._matters = [
            bool(node.users) and position not in self._sizes for position, node in enumerate(nodes)
        ]

    def __bool__(self) -> bool:
        return bool(self._axes)

    def axes(self, with_batch: bool) -> OpenAxes:
        """For each of its tensors."""
        own = self.tensors([self._axes.get(position, {}) for position in range(len(self._is_tensor))])
        return [{axis: name for axis, name in each.items() if axis or with_batch} for each in own]

    def tensors(self, arguments: Sequence[Any]) -> list[Any]:
        return [value for value, is_tensor in zip(arguments, self._is_tensor, strict=True) if is_tensor]

    def signature(self, arguments: Sequence[Any]) -> tuple[object, ...]:
        """All that a trace depends on, but for the open sizes."""

        def of(position: int, value: Any) -> object:
            if not self._is_tensor[position]:
                return value if self._matters[position] else None
            if not (axes := self._axes.get(position)):
                return value.shape, value.stride(), value.dtype, value.device
            sizes = tuple(None if axis in axes else size for axis, size in enumerate(value.shape))
            return sizes, None if value.is_contiguous() else order_of(value), value.dtype, value.device

        return present_autocast(), *(of(*each) for each in enumerate(arguments))

    def of_tensors(self, arguments: Sequence[Any]) -> Any:
        """A module that reads the open sizes from its tensors. The other arguments stay as these are."""
        others = [
            None if is_tensor else value for value, is_tensor in zip(arguments, self._is_tensor, strict=True)
        ]
        return _OfTensors(self._module, others, self.tensors(range(len(others))), self._sizes)


class _OfTensors(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self, module: Any, others: list[Any], positions: list[int], sizes: dict[int, tuple[int, int]]
    ) -> None:
        super().__init__()
        self.module, self._others, self._positions, self._sizes = module, others, positions, sizes

    def forward(self, *tensors: Any) -> Any:
        given = dict(enumerate(self._others)) | dict(zip(self._positions, tensors, strict=True))
        given |= {position: given[source].shape[axis] for position, (source, axis) in self._sizes.items()}
        return self.module(*given.values())


def order_of(tensor: Any) -> tuple[int, ...]:
    """Its axes as they lie in memory, from the outermost. For a stand-in, at the sizes that were traced."""
    strides = [stride if isinstance(stride, int) else stride.node.hint for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))
