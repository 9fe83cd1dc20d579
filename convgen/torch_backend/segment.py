"""A run of ATen ops as one net, which is built again whenever its weights change."""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from convgen import api
from convgen.errors import DeviceError, SpecError
from convgen.frontends.importing.finish import finish
from convgen.frontends.importing.symbols import Symbols
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.spec.tables import Flag, Table
from convgen.frontends.torch.contents import Contents
from convgen.frontends.torch.importer import AtenImporter, op_name, type_of
from convgen.ir.shapes import Layout, Shape, strides_of
from convgen.net.net import Net
from convgen.torch_backend.placements import reason_in, record

Run = Callable[..., list[Any]]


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
        self._run: Run | None = None
        self._snapshot: Contents | None = None
        self._lock = threading.Lock()

    def forward(self, *arguments: Any) -> list[Any]:
        with self._lock:
            if self._run is None or not self._options.frozen_weights:
                contents = Contents(a for a, marked in zip(arguments, self._is_weight, strict=True) if marked)
                if contents != self._snapshot:
                    self._run, self._snapshot = self._build(arguments), contents.shared()
            run = self._run
        assert run is not None
        return run(*arguments)

    def _build(self, arguments: Sequence[Any]) -> Run:
        calls = (node for node in self.module.graph.nodes if node.op == "call_function")
        ops = [op_name(node) for node in calls if node.target is not operator.getitem]
        try:
            net = self._compile(arguments)
        except Exception as error:  # whatever the cause, PyTorch can still run these ops
            record(ops, reason_in(error))
            return self.module.forward  # type: ignore[no-any-return]
        record(ops)

        def run(*arguments: Any) -> list[Any]:
            try:
                results = net(*(torch.atleast_1d(value.detach()) for value in self._inputs(arguments)))
            except (SpecError, DeviceError) as error:  # as when PyTorch's allocator holds all the memory
                record(ops, str(error))
                return list(self.module.forward(*arguments))
            return [
                _as_traced(y, n.meta["val"]) for y, n in zip(results.values(), self._outputs, strict=True)
            ]

        return run

    def _compile(self, arguments: Sequence[Any]) -> Net:
        graph, options, inputs = self.module.graph, self._options, self._inputs(arguments)
        outputs = {f"{node.name}:out": node for node in self._outputs}
        importer = AtenImporter(SpecWriter(Symbols(), outputs))
        placeholders = graph.find_nodes(op="placeholder")
        for node, value, marked in zip(placeholders, arguments, self._is_weight, strict=True):
            if marked:
                importer.bind(node, value)
            else:
                importer.values[node] = importer.writer.input(node.name, tuple(value.shape), type_of(value))
        importer.run(graph.nodes)
        written = finish(importer.writer, {name: importer.values[node] for name, node in outputs.items()})
        edges = [*inputs, *(node.meta["val"] for node in self._outputs)]
        return api.compile(
            {**written.tables, "name": "segment", "layout": _layout(edges)},
            written.weights,
            arch=options.arch,
            device=options.device or (str(inputs[0].device) if inputs[0].is_cuda else "auto"),
        )

    def _inputs(self, arguments: Sequence[Any]) -> list[Any]:
        return [value for value, marked in zip(arguments, self._is_weight, strict=True) if not marked]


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
    """With the strides that an eager call gives."""
    result = result.reshape(traced.shape)
    if result.stride() == traced.stride():
        return result
    if _lies_as(result, traced.stride()):
        return result.as_strided(traced.shape, traced.stride())
    return result.new_empty_strided(traced.shape, traced.stride()).copy_(result)
