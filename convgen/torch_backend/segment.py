"""A run of ATen ops as one net, which is built again whenever its weights change."""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from convgen import api
from convgen.errors import SpecError
from convgen.frontends.spec.tables import Flag, Table
from convgen.frontends.torch.contents import Contents
from convgen.frontends.torch.walk import DTYPES, Walk, op_name
from convgen.frontends.writing.finish import finish
from convgen.frontends.writing.writer import SpecWriter
from convgen.shapes import Layout, Shape, strides_of
from convgen.torch_backend.placements import record


class Options(Table):
    device: str | None = None  # default: the GPU that holds the tensors, or "auto" for tensors on the CPU
    arch: str | None = None
    tfloat32: Flag | None = None  # default: as PyTorch's own settings say, on CUDA tensors
    frozen_weights: Flag = False  # a promise, which spares each call the comparison and its wait for the GPU


class Segment(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, is_weight: Sequence[bool], options: Options) -> None:
        """`module` is a torch.fx.GraphModule that returns a list. Its shapes are static."""
        super().__init__()
        self.module, self._is_weight, self._options = module, is_weight, options
        self._outputs = module.graph.output_node().args[0]
        self._run: Callable[..., list[Any]] | None = None
        self._snapshot: Contents | None = None
        self._lock = threading.Lock()

    def forward(self, *arguments: Any) -> list[Any]:
        with self._lock:
            if self._run is None or not self._options.frozen_weights:
                contents = Contents(a for a, marked in zip(arguments, self._is_weight, strict=True) if marked)
                if contents != self._snapshot:
                    self._run, self._snapshot = self._build(arguments), contents
            run = self._run
        assert run is not None
        return run(*arguments)

    def _build(self, arguments: Sequence[Any]) -> Callable[..., list[Any]]:
        calls = self.module.graph.find_nodes
        ops = [
            op_name(n)
            for n in self.module.graph.nodes
            if n.op == "call_function" and n.target is not operator.getitem
        ]
        inputs = [value for value, marked in zip(arguments, self._is_weight, strict=True) if not marked]
        options, example = self._options, inputs[0]
        walk = Walk(SpecWriter(DTYPES[example.dtype], None, [f"{node.name}:out" for node in self._outputs]))
        try:
            for node, value, marked in zip(calls(op="placeholder"), arguments, self._is_weight, strict=True):
                if marked:
                    walk.bind(node, value)
                else:
                    walk.values[node] = walk.writer.input(node.name, tuple(value.shape))
            walk.run(self.module.graph.nodes)
            written = finish(walk.writer, {f"{node.name}:out": walk.values[node] for node in self._outputs})
        except SpecError as error:
            record(ops, str(error))
            return self.module.forward  # type: ignore[no-any-return]

        edges = [*inputs, *(node.meta["val"] for node in self._outputs)]
        net = api.compile(
            {**written.tables, "name": "segment", "layout": _layout(edges)},
            written.weights,
            dtype="tfloat32" if options.tfloat32 else None,
            arch=options.arch,
            device=options.device or (str(example.device) if example.is_cuda else "auto"),
        )
        record(ops)

        def run(*arguments: Any) -> list[Any]:
            inputs = (value for value, marked in zip(arguments, self._is_weight, strict=True) if not marked)
            results = net(*(torch.atleast_1d(value.detach()) for value in inputs)).values()
            return [_as_traced(y, node.meta["val"]) for y, node in zip(results, self._outputs, strict=True)]

        return run


def _layout(edges: Sequence[Any]) -> Layout:
    """The one in which most of the inputs' and results' elements lie already, and so need no copy."""
    first = sum(edge.numel() for edge in edges if edge.is_contiguous())
    last = sum(edge.numel() for edge in edges if _is_channels_last(edge))
    return Layout.CHANNELS_LAST if last > first else Layout.CHANNELS_FIRST


def _is_channels_last(tensor: Any) -> bool:
    order = Layout.CHANNELS_LAST.order(tensor.ndim)
    return _lies_as(tensor, strides_of(tuple(tensor.shape), order))


def _lies_as(tensor: Any, strides: Shape) -> bool:
    """The stride of an axis of one element moves nothing."""
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))


def _as_traced(result: Any, traced: Any) -> Any:
    """With the type and the strides that an eager call gives."""
    result = result.reshape(traced.shape)
    if (result.dtype, result.stride()) == (traced.dtype, traced.stride()):
        return result
    if result.dtype == traced.dtype and _lies_as(result, traced.stride()):
        return result.as_strided(traced.shape, traced.stride())
    return result.new_empty_strided(traced.shape, traced.stride(), dtype=traced.dtype).copy_(result)
