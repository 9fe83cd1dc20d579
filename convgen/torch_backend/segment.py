"""A run of ATen ops as one net, which reads its weights at each call."""

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from convgen import api
from convgen.compiler.driver import for_unseen_weights
from convgen.errors import DeviceError, SpecError
from convgen.frontends.importing.finish import Written, finish
from convgen.frontends.importing.symbols import Symbols
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.model import Outdated
from convgen.frontends.spec.tables import Flag, Table
from convgen.frontends.torch.following import Feed, Following
from convgen.frontends.torch.importer import AtenImporter, op_name, type_of
from convgen.ir.shapes import Layout, Shape, lie_alike, strides_of
from convgen.net.net import Net
from convgen.program.target import target_named
from convgen.runtime.selection import default_target, resolve_device
from convgen.torch_backend.autotuning import autotuned
from convgen.torch_backend.placements import reason_in, record

Run = Callable[..., list[Any]]
Built = TypeVar("Built")
Result = TypeVar("Result")


class Options(Table):
    device: str | None = None  # default: the GPU that holds the tensors, or "auto" for tensors on the CPU
    arch: str | None = None
    tfloat32: Flag | None = None  # default: as PyTorch's own settings say, on CUDA tensors
    frozen_weights: Flag = False  # a promise, so that weights are folded and packed once
    cuda_graphs: Flag = False
    max_autotune: Flag = False


@dataclass(frozen=True)
class FedNet:
    net: Net
    feed: Feed | None  # the places that it asks for are positions among the arguments

    def __call__(self, inputs: Iterable[Any], arguments: Sequence[Any]) -> list[Any]:
        named = dict(
            zip(self.net.program.inputs, (torch.atleast_1d(x.detach()) for x in inputs), strict=True)
        )
        weights = self.feed(arguments.__getitem__) if self.feed else None
        return list(self.net.run(named, weights=weights).values())


class UntilOutdated(Generic[Built]):
    """Keeps what was built, for as long as the few values that shaped it stay."""

    def __init__(self) -> None:
        self._built: Built | None = None
        self._lock = threading.Lock()

    def use(self, build: Callable[[], Built], action: Callable[[Built], Result]) -> Result:
        built = self._current(build, None)
        try:
            return action(built)
        except Outdated:
            return action(self._current(build, built))

    def _current(self, build: Callable[[], Built], outdated: Built | None) -> Built:
        with self._lock:
            if self._built is None or self._built is outdated:
                self._built = build()
            return self._built


class Segment(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, is_weight: Sequence[bool], options: Options) -> None:
        """`module` is a torch.fx.GraphModule that returns a list. Its shapes are static."""
        super().__init__()
        self.module, self._is_weight, self._options = module, is_weight, options
        self._outputs = module.graph.output_node().args[0]
        self._run: UntilOutdated[Run] = UntilOutdated()

    def forward(self, *arguments: Any) -> list[Any]:
        return self._run.use(partial(self._build, arguments), lambda run: run(*arguments))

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
                results = net(self._inputs(arguments), arguments)
            except Outdated:
                raise
            except (SpecError, DeviceError) as error:  # as when PyTorch's allocator holds all the memory
                record(ops, str(error))
                return list(self.module.forward(*arguments))
            return [_as_traced(y, n.meta["val"]) for y, n in zip(results, self._outputs, strict=True)]

        return run

    def _compile(self, arguments: Sequence[Any]) -> FedNet:
        graph, inputs = self.module.graph, self._inputs(arguments)
        outputs = {f"{node.name}:out": node for node in self._outputs}
        importer = AtenImporter(SpecWriter(Symbols(), outputs), following=(following := Following()))
        placeholders = graph.find_nodes(op="placeholder")
        for position, (node, value) in enumerate(zip(placeholders, arguments, strict=True)):
            if self._is_weight[position]:
                is_frozen = self._options.frozen_weights
                importer.bind(
                    node, value if is_frozen else following.tensor(position, value, inputs[0].device)
                )
            else:
                importer.values[node] = importer.writer.input(node.name, tuple(value.shape), type_of(value))
        importer.run(graph.nodes)
        written = finish(importer.writer, {name: importer.values[node] for name, node in outputs.items()})
        edges = [*inputs, *(node.meta["val"] for node in self._outputs)]
        return compile_for(inputs[0], *following.finish(written), _layout(edges), self._options)

    def _inputs(self, arguments: Sequence[Any]) -> list[Any]:
        return [value for value, marked in zip(arguments, self._is_weight, strict=True) if not marked]


def compile_for(input: Any, written: Written, feed: Feed | None, layout: Layout, options: Options) -> FedNet:
    weights = None if feed else written.weights
    model = api.read_model({**written.tables, "name": "segment", "layout": layout}, None, weights)
    model = for_unseen_weights(model, None) if feed else model
    device = resolve_device((options.device or (str(input.device) if input.is_cuda else "auto")).lower())
    target = target_named(options.arch) if options.arch else default_target(device)
    model = autotuned(model, target, device) if options.max_autotune else model
    return FedNet(api.compile_model(model, None, None, target, device), feed)


def with_strides(result: Any, strides: Shape) -> Any:
    if result.stride() == strides:
        return result
    if lie_alike(result.shape, result.stride(), strides):
        return result.as_strided(result.shape, strides)
    return result.new_empty_strided(result.shape, strides).copy_(result)


def _layout(edges: Sequence[Any]) -> Layout:
    """The one in which most of the inputs' and results' elements lie already, and so need no copy."""
    first = sum(edge.numel() for edge in edges if edge.is_contiguous())
    last = sum(edge.numel() for edge in edges if _is_channels_last(edge))
    return Layout.CHANNELS_LAST if last > first else Layout.CHANNELS_FIRST


def _is_channels_last(tensor: Any) -> bool:
    order = Layout.CHANNELS_LAST.order(tensor.ndim)
    return lie_alike(tensor.shape, tensor.stride(), strides_of(tuple(tensor.shape), order))


def _as_traced(result: Any, traced: Any) -> Any:
    """With the strides that an eager call gives."""
    return with_strides(result.reshape(traced.shape), traced.stride())
