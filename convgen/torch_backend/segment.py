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
from convgen.shapes import Layout
from convgen.torch_backend.placements import record


class Options(Table):
    device: str | None = None  # default: the GPU that holds the tensors, or "auto" for tensors on the CPU
    arch: str | None = None
    tfloat32: Flag = False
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

        net = api.compile(
            {**written.tables, "name": "segment", "layout": _layout(example)},
            written.weights,
            dtype="tfloat32" if options.tfloat32 and example.dtype is torch.float32 else None,
            arch=options.arch,
            device=options.device or (str(example.device) if example.is_cuda else "auto"),
        )
        record(ops)

        def run(*arguments: Any) -> list[Any]:
            inputs = (value for value, marked in zip(arguments, self._is_weight, strict=True) if not marked)
            results = net(*(torch.atleast_1d(value.detach()) for value in inputs)).values()
            return [_as_traced(y, node.meta["val"]) for y, node in zip(results, self._outputs, strict=True)]

        return run


def _layout(example: Any) -> Layout:
    is_last = example.ndim > 2 and example.movedim(1, -1).is_contiguous() and not example.is_contiguous()
    return Layout.CHANNELS_LAST if is_last else Layout.CHANNELS_FIRST


def _as_traced(result: Any, traced: Any) -> Any:
    """The ops after it were traced with these strides, and a view may need them."""
    result = result.reshape(traced.shape)
    if (result.dtype, result.stride()) == (traced.dtype, traced.stride()):
        return result
    return result.new_empty_strided(traced.shape, traced.stride(), dtype=traced.dtype).copy_(result)
