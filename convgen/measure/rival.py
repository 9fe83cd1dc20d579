"""The same net in PyTorch, whose convolutions are cuDNN's, written as a careful user would write it.

Batch norm is folded, elementwise steps work in place, and a 1D layer runs as a 2D one so that it can be
channels-last too. Importing this module imports PyTorch.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from convgen.checkpoint import Checkpoint
from convgen.compiler.passes.drop_dead_layers import drop_dead_layers
from convgen.compiler.passes.expand_batch_norm import expand_batch_norm
from convgen.compiler.passes.fold_batch_norm import fold_batch_norm
from convgen.compiler.passes.fuse_epilogues import fuse_epilogues
from convgen.compiler.passes.pipeline import run_passes
from convgen.ir.conv import Conv, ConvTranspose, Linear
from convgen.ir.epilogue import Activation, Binary, Step
from convgen.ir.graph import Graph, Node
from convgen.ir.op import Constant, Elementwise, Input
from convgen.ir.pooling import AvgPool, MaxPool
from convgen.ir.reductions import Argmax, Mean, Softmax
from convgen.ir.shapes import Layout, strides_of
from convgen.ir.views import Concat, Reshape, Transpose
from convgen.ir.weight import Weight

Tensor = Any
Values = dict[str, Tensor]

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "clip": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "sigmoid": lambda x, inplace: x.sigmoid_() if inplace else x.sigmoid(),
    "tanh": lambda x, inplace: x.tanh_() if inplace else x.tanh(),
    "gelu": lambda x, inplace: F.gelu(x),
    "gelu_tanh": lambda x, inplace: F.gelu(x, approximate="tanh"),
}


class NoRival(Exception):
    """The net has a layer, or the variant a demand, that this module cannot give to PyTorch."""


@dataclass(frozen=True)
class Variant:
    layout: Layout
    # "separate": one call for each step. "fused": cuDNN's own call for convolution, bias, residual and ReLU.
    # "bare": the convolution alone, which is less work. "compiled": torch.compile of the first.
    calls: str

    def __str__(self) -> str:
        return f"{self.layout} {self.calls}"


class Folded:
    """A graph with batch norm folded and elementwise steps in their producers, and its weights' values."""

    def __init__(self, graph: Graph, checkpoint: Checkpoint, device: str) -> None:
        self.graph = run_passes(graph, (drop_dead_layers, fold_batch_norm, expand_batch_norm, fuse_epilogues))
        self.device = device

        @functools.cache
        def value(weight: Weight) -> Tensor:
            return torch.from_numpy(weight.evaluate(checkpoint).astype(np.float32)).to(device)

        self.value = value


class Rival:
    """Holds its own copy of the weights."""

    def __init__(self, folded: Folded, variant: Variant) -> None:
        self._graph, self._value, self._device = folded.graph, folded.value, folded.device
        self._variant = variant
        self._dtype = getattr(torch, self._graph.dtype.numpy.name)
        nodes = [node for node in self._graph if not isinstance(node.op, Input)]
        if variant.calls == "fused" and not any(_cudnn_fuses(node, self._graph) for node in nodes):
            raise NoRival("cuDNN fuses nothing here")
        if variant.calls == "bare" and not (
            len(nodes) == 1 and isinstance(nodes[0].op, Conv | ConvTranspose)
        ):
            raise NoRival("the net is more than one convolution")
        self._layers = [(node.name, self._layer(node)) for node in nodes]
        # So that a value's memory is reused once its last reader has run, as in a module's forward.
        self._last_reader = {source: node.name for node in nodes for source in node.reads}

    def __call__(self, inputs: Mapping[str, Tensor]) -> Values:
        values, outputs = dict(inputs), self._graph.outputs
        for name, layer in self._layers:
            values[name] = layer(values)
            values = {
                k: v for k, v in values.items() if self._last_reader.get(k) != name or k in outputs.values()
            }
        return {name: values[node] for name, node in outputs.items()}

    def in_layout(self, tensor: Tensor) -> Tensor:
        shape = tuple(tensor.shape)
        strides = strides_of(shape, self._variant.layout.order(len(shape)))
        return torch.empty_strided(shape, strides, dtype=self._dtype, device=self._device).copy_(tensor)

    def random_inputs(self) -> Values:
        return {n.name: self.in_layout(torch.randn(n.shape, device=self._device)) for n in self._graph.inputs}

    def _tensor(self, weight: Weight | None) -> Tensor:
        return weight and self.in_layout(self._value(weight))

    def _layer(self, node: Node) -> Callable[[Values], Tensor]:
        if isinstance(node.op, Conv | ConvTranspose):
            return self._convolution(node, node.op)
        operation = self._operation(node)
        finish = self._epilogue(node.epilogue, in_place=not isinstance(node.op, Elementwise))
        return lambda values: finish(operation(*(values[name] for name in node.inputs)), values)

    def _operation(self, node: Node) -> Callable[..., Tensor]:
        match op := node.op:
            case Elementwise():
                return lambda x: x.expand(op.shape)
            case Linear():
                weight, bias = self._tensor(op.weight), self._tensor(op.bias)
                return lambda x: F.linear(x, weight, bias)
            case MaxPool() | AvgPool() if all(before == after for before, after in op.window.padding):
                window = (op.window.kernel, op.window.stride, op.window.before)
                if isinstance(op, MaxPool):
                    pool = getattr(F, f"max_pool{op.window.rank}d")
                    return lambda x: pool(x, *window, op.window.dilation, op.ceil_mode)
                if max(op.window.dilation) == 1:
                    pool = getattr(F, f"avg_pool{op.window.rank}d")
                    return lambda x: pool(x, *window, op.ceil_mode, op.count_include_pad)
            case Mean():
                return lambda x: x.mean(op.axes, op.keepdim)
            case Softmax(axes=(axis,)):
                return lambda x: x.softmax(axis)
            case Argmax(axes=(axis,)):
                return lambda x: x.argmax(axis, op.keepdim)
            case Concat():
                return lambda *parts: torch.cat(parts, op.axis)
            case Reshape():
                return lambda x: x.reshape(op.shape)
            case Transpose():
                return lambda x: x.permute(op.axes)
            case Constant():
                value = self._tensor(op.value.reshape(1, *op.value.shape))
                return lambda: value.expand(node.shape)
        raise NoRival(f"there is no PyTorch side for {op}")

    def _epilogue(self, steps: tuple[Step, ...], in_place: bool = True) -> Callable[[Tensor, Values], Tensor]:
        functions = [self._step(step, in_place or index > 0) for index, step in enumerate(steps)]

        def finish(x: Tensor, values: Values) -> Tensor:
            for function in functions:
                x = function(x, values)
            return x

        return finish

    def _step(self, step: Step, in_place: bool) -> Callable[[Tensor, Values], Tensor]:
        if isinstance(step, Activation):
            if step.name not in _ACTIVATIONS:
                raise NoRival(f"there is no PyTorch side for {step.name}")
            activate = _ACTIVATIONS[step.name]
            return lambda x, _: activate(x, *step.parameters, inplace=in_place)
        if step.operator == "prelu" or (step.swapped and step.operator in ("sub", "div")):
            raise NoRival(f"there is no PyTorch side for this {step.operator}")
        combine = getattr(torch.Tensor, step.operator + "_" * in_place)
        operand = self._tensor(step.operand) if isinstance(step.operand, Weight) else step.operand
        return lambda x, values: combine(x, values[operand] if isinstance(operand, str) else operand)

    def _convolution(self, node: Node, op: Conv | ConvTranspose) -> Callable[[Values], Tensor]:
        calls, window, steps = self._variant.calls, op.window, node.epilogue
        lift = (1,) * (window.rank == 1)  # the height that a 1D layer gains
        weight = self._tensor(op.weight.reshape(*op.weight.shape[:2], *lift, *window.kernel))
        bias = None if calls == "bare" else self._tensor(op.bias)
        stride, dilation = lift + window.stride, lift + window.dilation
        sides = ((0, 0),) * len(lift) + window.padding
        padding = [before for before, _ in sides]
        explicit, crop = _padding_plan(node, op, sides)
        if explicit:
            padding = [0] * len(sides)

        fused = calls == "fused" and _cudnn_fuses(node, self._graph)
        finish = self._epilogue(() if fused or calls == "bare" else steps)
        geometry = (stride, padding, dilation, op.groups)

        def convolve(x: Tensor, values: Values) -> Tensor:
            if isinstance(op, ConvTranspose):
                extra = [before - after for before, after in sides]
                transposed = getattr(F, f"conv_transpose{len(sides)}d")
                return transposed(x, weight, bias, stride, padding, extra, op.groups, dilation)
            if explicit:
                x = F.pad(x, explicit, "constant" if op.padding_mode == "zeros" else op.padding_mode)
            if not fused:
                return getattr(F, f"conv{len(sides)}d")(x, weight, bias, *geometry)
            if not node.operands:
                return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
            residual = values[node.operands[0]]
            residual = residual.unsqueeze(2) if lift else residual
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)

        def layer(values: Values) -> Tensor:
            x = values[node.inputs[0]]
            y = convolve(x.unsqueeze(2), values).squeeze(2) if lift else convolve(x, values)
            return finish(y, values)[crop]

        return layer


def _padding_plan(
    node: Node, op: Conv | ConvTranspose, sides: tuple[tuple[int, int], ...]
) -> tuple[list[int], tuple[slice, ...]]:
    """PyTorch pads both sides alike. Gives F.pad's argument if that is needed, and a crop of the result.

    Causal padding costs no copy: both sides get the larger padding, and a view drops the spare outputs.
    """
    if isinstance(op, ConvTranspose):
        if any(before < 0 or after > before for before, after in sides):
            raise NoRival("PyTorch's transposed convolution cannot crop like this")
        return [], ()
    symmetric = all(before == after for before, after in sides)
    croppable = all(before >= after for before, after in sides) and not any(
        isinstance(step, Binary) for step in node.epilogue
    )
    if op.padding_mode == "zeros" and (symmetric or croppable):
        return [], () if symmetric else tuple(map(slice, node.shape))
    return [amount for side in reversed(sides) for amount in side], ()


def _cudnn_fuses(node: Node, graph: Graph) -> bool:
    if not isinstance(node.op, Conv):
        return False
    match node.epilogue:
        case (Activation("relu"),):
            return True
        case (Binary("add", str(residual)), Activation("relu")):
            return graph[residual].shape == node.shape
    return False
