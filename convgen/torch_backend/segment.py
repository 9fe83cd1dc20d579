"""A run of ATen ops as one net, which is built again whenever its weights change."""

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any, Generic, TypeVar

import torch

from convgen import api
from convgen.errors import DeviceError, SpecError
from convgen.frontends.importing.finish import Written, finish
from convgen.frontends.importing.symbols import Symbols
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.spec.tables import Flag, Table
from convgen.frontends.torch.contents import Contents
from convgen.frontends.torch.importer import AtenImporter, op_name, type_of
from convgen.ir.shapes import Layout, Shape, strides_of
from convgen.net.net import Net
from convgen.program.target import target_named
from convgen.runtime.selection import default_target, resolve_device
from convgen.torch_backend.autotuning import autotuned
from convgen.torch_backend.placements import reason_in, record

Run = Callable[..., list[Any]]
Built = TypeVar("Built")


class Options(Table):
    device: str | None = None  # default: the GPU that holds the tensors, or "auto" for tensors on the CPU
    arch: str | None = None
    tfloat32: Flag | None = None  # default: as PyTorch's own settings say, on CUDA tensors
    frozen_weights: Flag = False  # a promise, which spares each call the comparison and its wait for the GPU
    cuda_graphs: Flag = False
    max_autotune: Flag = False


class UntilWeightsChange(Generic[Built]):
    """Keeps what was built from some weights."""

    def __init__(self, options: Options) -> None:
        self._is_frozen = options.frozen_weights
        self._built: Built | None = None
        self._snapshot: Contents | None = None
        self._lock = threading.Lock()

    def get(self, weights: Iterable[Any], build: Callable[[], Built]) -> Built:
        with self._lock:
            if self._built is None or not self._is_frozen:
                contents = Contents(weights)
                if self._built is None or contents != self._snapshot:
                    self._built, self._snapshot = build(), contents.shared()
            return self._built


class Segment(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, is_weight: Sequence[bool], options: Options) -> None:
        """`module` is a torch.fx.GraphModule that returns a list. Its shapes are static."""
        super().__init__()
        self.module, self._is_weight, self._options = module, is_weight, options
        self._outputs = module.graph.output_node().args[0]
        self._run: UntilWeightsChange[Run] = UntilWeightsChange(options)

    def forward(self, *arguments: Any) -> list[Any]:
        return self._run.get(compress(arguments, self._is_weight), partial(self._build, arguments))(
            *arguments
        )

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
        graph, inputs = self.module.graph, self._inputs(arguments)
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
        return compile_for(inputs[0], written, _layout(edges), self._options)

    def _inputs(self, arguments: Sequence[Any]) -> list[Any]:
        return [value for value, marked in zip(arguments, self._is_weight, strict=True) if not marked]


def compile_for(input: Any, written: Written, layout: Layout, options: Options) -> Net:
    model = api.read_model({**written.tables, "name": "segment", "layout": layout}, None, written.weights)
    device = resolve_device((options.device or (str(input.device) if input.is_cuda else "auto")).lower())
    target = target_named(options.arch) if options.arch else default_target(device)
    model = autotuned(model, target, device) if options.max_autotune else model
    return api.compile_model(model, None, None, target, device)


def with_strides(result: Any, strides: Shape) -> Any:
    if result.stride() == strides:
        return result
    if _lies_as(result, strides):
        return result.as_strided(result.shape, strides)
    return result.new_empty_strided(result.shape, strides).copy_(result)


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
    return with_strides(result.reshape(traced.shape), traced.stride())
