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
from convgen.ir.expr import ARITHMETIC, BITWISE, PRIMITIVES, Call, Expr, Number, Operand, Variable, X, call
from convgen.ir.graph import Graph, Node
from convgen.ir.matmul import Attention, Matmul
from convgen.ir.op import Constant, Elementwise, Input
from convgen.ir.pooling import AvgPool, MaxPool
from convgen.ir.reductions import Argmax, Mean, Softmax
from convgen.ir.shapes import Layout, strides_of
from convgen.ir.views import Concat, Reshape, Transpose
from convgen.ir.weight import Weight

Tensor = Any
Values = dict[str, Tensor]
# Finds an argument among an epilogue's results so far, or the net's values.
Read = Callable[[list[Tensor], Values], Tensor]
Step = tuple[Callable[..., Tensor], list[Read]]

# Those that PyTorch has in one call, with a number for each parameter.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "clip": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "elu": F.elu,
    "mish": F.mish,
    "sigmoid": lambda x, inplace: x.sigmoid_() if inplace else x.sigmoid(),
    "tanh": lambda x, inplace: x.tanh_() if inplace else x.tanh(),
    "gelu": lambda x, inplace: F.gelu(x),
    "gelu_tanh": lambda x, inplace: F.gelu(x, approximate="tanh"),
    "softplus": lambda x, inplace: F.softplus(x),
}
# Every other primitive is PyTorch's function of its name.
_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    **{
        name: functools.partial(lambda f, a, b: f(a.long(), b.long()), getattr(torch, name))
        for name in BITWISE
    },
    "where": lambda condition, a, b: torch.where(condition.bool(), a, b),
    "prelu": lambda x, slope: torch.where(x < 0, x * slope, x),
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
        typed = (n for n in self._graph if isinstance(n.op, Input) or self._graph.multiply_adds(n))
        if any(node.dtype is not self._graph.dtype for node in typed):
            raise NoRival("there is no PyTorch side for inputs or products of several types")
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
            case Matmul():
                return lambda left, right: left @ right
            case Attention() if op.scale:
                grouped = self._graph[node.inputs[1]].shape[-3] != node.shape[-3]
                return functools.partial(
                    F.scaled_dot_product_attention, is_causal=op.causal, scale=op.scale, enable_gqa=grouped
                )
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

    def _epilogue(self, expr: Expr, in_place: bool = True) -> Callable[[Tensor, Values], Tensor]:
        """Each call becomes a function of the results so far, so that a timed run walks no expression."""
        overwritten = set(expr.trunk[not in_place :]) - {part for part, uses in expr.uses.items() if uses > 1}
        steps: list[Step] = []

        def of_leaf(leaf: Number | Operand | Variable) -> Read:
            if isinstance(leaf, Variable):
                return lambda results, _: results[0]
            if isinstance(leaf, Operand) and isinstance(name := leaf.source, str):
                return lambda _, values: values[name]
            source = leaf.value if isinstance(leaf, Number) else leaf.source
            # A tensor of no axes on the host is passed to a kernel as a number is.
            held = self._tensor(source) if isinstance(source, Weight) else torch.tensor(source)
            return lambda *_: held

        def of_call(part: Call, reads: list[Read]) -> Read:
            if part.function in ("add", "mul") and part.arguments[1] in overwritten:
                part, reads = call(part.function, *part.arguments[::-1]), reads[::-1]
            steps.append((self._function(part, part.arguments[0] in overwritten), reads))
            place = len(steps)
            return lambda results, _: results[place]

        last = expr.fold(of_leaf, of_call)

        def finish(x: Tensor, values: Values) -> Tensor:
            results = [x]
            for function, reads in steps:
                results.append(function(*(read(results, values) for read in reads)))
            return last(results, values)

        return finish

    def _function(self, part: Call, in_place: bool) -> Callable[..., Tensor]:
        name, numbers = part.function, [each.value for each in part.arguments[1:] if isinstance(each, Number)]
        if name in _ACTIVATIONS and len(numbers) == len(part.arguments) - 1:
            return lambda x, *_: _ACTIVATIONS[name](x, *numbers, inplace=in_place)
        if name in ARITHMETIC:
            return getattr(torch.Tensor, name + "_" * in_place)  # type: ignore[no-any-return]
        if name not in PRIMITIVES:
            raise NoRival(f"there is no PyTorch side for {name}")
        function = _PRIMITIVES.get(name) or getattr(torch, name)
        return lambda *arguments: function(*arguments).to(self._dtype)

    def _convolution(self, node: Node, op: Conv | ConvTranspose) -> Callable[[Values], Tensor]:
        calls, window = self._variant.calls, op.window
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
        finish = self._epilogue(X if fused or calls == "bare" else node.epilogue)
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
    croppable = all(before >= after for before, after in sides) and not node.epilogue.leaves(Operand)
    if op.padding_mode == "zeros" and (symmetric or croppable):
        return [], () if symmetric else tuple(map(slice, node.shape))
    return [amount for side in reversed(sides) for amount in side], ()


def _cudnn_fuses(node: Node, graph: Graph) -> bool:
    if not isinstance(node.op, Conv):
        return False
    match node.epilogue:
        case Call("relu", (Variable(),)):
            return True
        case Call(
            "relu", (Call("add", (Variable(), Operand(str(name))) | (Operand(str(name)), Variable())),)
        ):
            return graph[name].shape == node.shape
    return False
