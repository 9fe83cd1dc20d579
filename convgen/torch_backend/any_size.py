"""A whole graph as one net with named sizes, for a graph in which Dynamo left some axes open."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from convgen.errors import DeviceError, SpecError
from convgen.frontends.importing.attempts import with_fixed_batch, with_free_batch
from convgen.frontends.importing.finish import Written, finish
from convgen.frontends.importing.inputs import Inputs
from convgen.frontends.importing.symbols import Symbols
from convgen.frontends.importing.values import Tensor
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.torch.following import Following
from convgen.frontends.torch.importer import (
    ROUNDS,
    AtenImporter,
    constant_nodes,
    op_name,
    results_of,
    type_of,
)
from convgen.frontends.torch.sizes import TracedSizes
from convgen.frontends.torch.trace import Trace, trace
from convgen.ir.shapes import Layout, strides_of
from convgen.torch_backend.open_axes import OpenGraph, order_of
from convgen.torch_backend.partition import owner_of
from convgen.torch_backend.placements import WHOLE_GRAPH, record
from convgen.torch_backend.precision import Rounding
from convgen.torch_backend.segment import FedNet, Options, UntilOutdated, compile_for, with_strides


@dataclass(frozen=True)
class _Built:
    fed: FedNet
    traced: Trace


class AnySizePlan:
    def __init__(
        self,
        graph: OpenGraph,
        arguments: Sequence[Any],
        is_weight: Sequence[bool],
        options: Options,
        rounds: Rounding,
    ) -> None:
        """These arguments give the typical sizes. A SpecError if one net cannot be the whole graph."""
        self._graph, self._is_weight, self._options, self._rounds = (
            graph,
            graph.tensors(is_weight),
            options,
            rounds,
        )
        self.signature = (rounds, *graph.signature(arguments))
        self._module = graph.of_tensors(arguments)
        self._is_batch_free = all(0 in axes for axes in self._computed(graph.axes(with_batch=True)).values())
        self._traces: dict[bool, Trace] = {}  # by whether the batch is free
        self._inputs = self._named(graph.tensors(arguments))
        self._built: UntilOutdated[_Built] = UntilOutdated()
        build = functools.partial(self._build, graph.tensors(arguments))
        self._program = self._built.use(build, lambda built: built.fed.net.program)

    def takes(self, arguments: Sequence[Any]) -> bool:
        program = self._program
        shapes = {
            name: tuple(x.shape) or (1,) for name, x in self._computed(self._graph.tensors(arguments)).items()
        }
        if not all(all(shape) and program.takes(name, shape) for name, shape in shapes.items()):
            return False
        try:
            program.sizes_in(shapes)
        except SpecError:
            return False
        return program.fixed_batch or len({shape[0] for shape in shapes.values()}) == 1

    def __call__(self, *arguments: Any) -> Any:
        tensors = self._graph.tensors(arguments)
        try:
            return self._built.use(
                functools.partial(self._build, tensors), functools.partial(self._run, tensors)
            )
        except (SpecError, DeviceError) as error:  # as when PyTorch's allocator holds all the memory
            record(WHOLE_GRAPH, str(error))
            return self._module(*tensors)

    def _run(self, tensors: Sequence[Any], built: _Built) -> Any:
        results = built.fed(self._computed(tensors).values(), tensors)
        traced = (node.meta["val"] for node in built.traced.results)
        return pytree.tree_unflatten(list(map(_as_traced, results, traced)), built.traced.structure)

    def _computed(self, tensors: Sequence[Any]) -> dict[str, Any]:
        return {f"input{n}": each for n, each in enumerate(tensors) if not self._is_weight[n]}

    def _named(self, tensors: Sequence[Any]) -> Inputs:
        inputs, axes = self._computed(tensors), self._computed(self._graph.axes(with_batch=False))
        if len({x.device for x in tensors}) > 1 or tensors[0].device.type not in ("cpu", "cuda"):
            raise SpecError("its tensors must all be on the CPU or on one CUDA device")
        shapes = {
            key: tuple(axes[key].get(*each) for each in enumerate(x.shape)) for key, x in inputs.items()
        }
        return Inputs.of(
            shapes, {name: inputs[key].shape[axis] for key in axes for axis, name in axes[key].items()}
        )

    def _build(self, tensors: Sequence[Any]) -> _Built:
        following, batch, sizes = Following(), self._inputs.batch, self._inputs.sizes
        write = functools.partial(self._write, tensors, following)
        written = with_free_batch(write, batch, sizes) if self._is_batch_free else None
        self._is_batch_free = bool(written)
        if not written and not sizes:
            raise SpecError("it depends on the size of its batch")
        written = written or with_fixed_batch(write, batch, sizes)
        traced, inputs = self._traces[self._is_batch_free], list(self._computed(tensors).values())
        edges = [*inputs, *(node.meta["val"] for node in traced.results)]
        is_last = all(order_of(edge) == Layout.CHANNELS_LAST.order(edge.ndim) for edge in edges)
        layout = Layout.CHANNELS_LAST if is_last else Layout.CHANNELS_FIRST
        fed = compile_for(inputs[0], *following.finish(written), layout, self._options)
        record(self._ops(traced))
        return _Built(fed, traced)

    def _write(self, tensors: Sequence[Any], following: Following, symbols: Symbols) -> Written:
        traced = self._traced(tensors, bool(symbols.batch))
        outputs = {f"output{n}": node for n, node in enumerate(traced.results)}
        importer = AtenImporter(
            writer := SpecWriter(symbols, outputs), TracedSizes.of(traced, symbols), following
        )
        values = list(traced.stored.values())
        for position, (value, marked) in enumerate(zip(tensors, self._is_weight, strict=True)):
            is_live = marked and not self._options.frozen_weights
            values.append(following.tensor(position, value, value.device) if is_live else value)
        names = dict(
            zip(
                self._computed(traced.placeholders[len(traced.stored) :]).values(),
                self._inputs.shapes,
                strict=True,
            )
        )
        for node, value in zip(traced.placeholders, values, strict=True):
            if node in names:
                importer.values[node] = writer.input(
                    names[node], self._inputs.shapes[names[node]], type_of(value)
                )
            else:
                importer.bind(node, value)
        importer.run(traced.module.graph.nodes)
        if not all(isinstance(importer.values[node], Tensor) for node in outputs.values()):
            raise SpecError("one of its results is a constant")
        return finish(writer, {name: importer.values[node] for name, node in outputs.items()})

    def _traced(self, tensors: Sequence[Any], is_batch_free: bool) -> Trace:
        if is_batch_free not in self._traces:
            # Of a view, PyTorch would give the base symbols too.
            dense = [
                x if marked else x.new_empty_strided(x.shape, strides_of(tuple(x.shape), order_of(x)))
                for x, marked in zip(tensors, self._is_weight, strict=True)
            ]
            traced = trace(self._module, dense, {}, self._graph.axes(is_batch_free))
            if traced.changed or not all(
                torch.is_tensor(getattr(n, "meta", {}).get("val")) for n in traced.results
            ):
                raise SpecError("it writes to an argument, or gives what is no tensor")
            owners = list(map(owner_of, traced.results))
            if len({*owners, *traced.placeholders}) < len(owners) + len(traced.placeholders):
                raise SpecError("one of its results shares memory with another tensor")
            for node in traced.module.graph.nodes:
                node.meta[ROUNDS] = node.op == "call_function" and self._rounds.of(node)
            self._traces[is_batch_free] = traced
        return self._traces[is_batch_free]

    def _ops(self, traced: Trace) -> list[str]:
        nodes, inputs = traced.module.graph.nodes, self._computed(traced.placeholders[len(traced.stored) :])
        constants = constant_nodes(nodes, set(traced.placeholders) - set(inputs.values()))
        calls = (n for n in nodes if n.op == "call_function" and n.target is not operator.getitem)
        return [
            op_name(node) for node in calls if node not in constants and torch.is_tensor(results_of(node)[0])
        ]


def _as_traced(result: Any, traced: Any) -> Any:
    """With its axes in the order in which an eager call lays them."""
    result = result if traced.ndim else result.reshape(())
    return with_strides(result, strides_of(tuple(result.shape), order_of(traced)))
