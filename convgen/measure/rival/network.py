"""A graph as PyTorch's calls, with its convolutions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from convgen.checkpoint import Checkpoint
from convgen.compiler.passes.drop_dead_layers import drop_dead_layers
from convgen.compiler.passes.fold_batch_norm import fold_batch_norm
from convgen.compiler.passes.fuse_epilogues import fuse_epilogues
from convgen.compiler.passes.pipeline import run_passes
from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.doubles import DoubleMap
from convgen.ir.expr import Call, Expr, Operand, Variable, X, call
from convgen.ir.graph import Graph, Node
from convgen.ir.integers import IntegerMap
from convgen.ir.op import Arange, Constant, Elementwise, Input
from convgen.ir.reductions import GroupNorm, LayerNorm
from convgen.ir.resampling import PixelShuffle
from convgen.ir.shapes import Layout, strides_of
from convgen.ir.views import Concat, View
from convgen.ir.weight import Weight
from convgen.measure.rival.ops import Context, NoRival, operation
from convgen.measure.rival.steps import Tensor, Values, evaluator, storing, torch_type

# With no epilogue, these need no float.
_EXACT = (IntegerMap, DoubleMap, Arange, View, Concat, Elementwise, PixelShuffle)


@dataclass(frozen=True)
class Variant:
    layout: Layout
    # "separate": one call for each step. "fused": cuDNN's own call for convolution, bias, residual and ReLU.
    # "bare": the convolution alone, which is less work. "compiled": torch.compile of the first.
    # "tensorrt": an engine that is built from the first.
    calls: str

    def __str__(self) -> str:
        return f"{self.layout} {self.calls}"


class Folded:
    """A graph with batch norm folded and elementwise steps in their producers, and its weights' values."""

    def __init__(self, graph: Graph, checkpoint: Checkpoint, device: str) -> None:
        self.graph = run_passes(graph, (drop_dead_layers, fold_batch_norm, fuse_epilogues))
        self.device = device

        @functools.cache
        def value(weight: Weight, wide: bool) -> Tensor:
            cells = weight.evaluate(checkpoint).astype(np.float64 if wide else np.float32)
            return torch.from_numpy(cells).to(device)

        self.value = value


class Rival:
    """Holds its own copy of the weights."""

    def __init__(self, folded: Folded, variant: Variant) -> None:
        self._graph, self._value, self._device = folded.graph, folded.value, folded.device
        self._variant = variant
        nodes = [node for node in self._graph if not isinstance(node.op, Input)]
        if variant.calls == "fused" and not any(_cudnn_fuses(node, self._graph) for node in nodes):
            raise NoRival("cuDNN fuses nothing here")
        if variant.calls == "bare" and not (
            len(nodes) == 1 and isinstance(nodes[0].op, Conv | ConvTranspose)
        ):
            raise NoRival("the net is more than one convolution")
        # So that a value's memory is reused once its last reader has run, as in a module's forward.
        last_reader = {source: node.name for node in nodes for source in node.reads}
        last_reader |= dict.fromkeys(self._graph.outputs.values(), "")
        self._layers = [
            (
                node.name,
                self._layer(node),
                [name for name in set(node.reads) if last_reader[name] == node.name],
            )
            for node in nodes
        ]
        self._outputs = dict(self._graph.outputs)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Values:
        values = dict(inputs)
        for name, layer, spent in self._layers:
            values[name] = layer(values)
            for source in spent:
                del values[source]
        return {name: values[node] for name, node in self._outputs.items()}

    def in_layout(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        shape = tuple(tensor.shape)
        strides = strides_of(shape, self._variant.layout.order(len(shape)))
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device).copy_(tensor)

    def random_inputs(self) -> Values:
        def drawn(node: Node) -> Tensor:
            x = torch.randn(node.shape, device=self._device)
            return storing(node.dtype)(64 * x.abs()) if node.dtype.saturates else x

        return {node.name: self.in_layout(drawn(node), torch_type(node.dtype)) for node in self._graph.inputs}

    def _tensor(self, dtype: torch.dtype, weight: Weight | None) -> Tensor:
        return weight and self.in_layout(self._value(weight, dtype is torch.float64), dtype)

    def _layer(self, node: Node) -> Callable[[Values], Tensor]:
        op, sources = node.op, [self._graph[name] for name in node.inputs]
        if isinstance(op, Conv | ConvTranspose):
            return self._convolution(node, op)
        dtype, (affine, epilogue) = self._working_type(node), _split_affine(node)
        if not epilogue.leaves(Variable):  # a constant, which still needs its shape
            epilogue = call("where", 1, epilogue, X)
        hold = functools.partial(self._tensor, dtype)
        run = operation(
            op, Context([n.shape for n in sources], node.shape, dtype, self._device, hold, affine)
        )
        finish = evaluator(epilogue, dtype, hold, in_place=not isinstance(op, Elementwise))
        wraps, is_exact = isinstance(op, IntegerMap) and op.wraps, isinstance(op, _EXACT) and not epilogue
        store = (
            functools.partial(lambda to, x: x.to(to), torch_type(node.dtype))
            if wraps
            else storing(node.dtype)
        )
        names = node.inputs

        def layer(values: Values) -> Tensor:
            inputs = [values[name] if is_exact else values[name].to(dtype) for name in names]
            return store(finish(run(*inputs), values))

        return layer

    def _working_type(self, node: Node) -> torch.dtype:
        """That of a product's operands, or else the widest float that the node meets."""
        if named := node.op.operand_type(0) or (isinstance(node.op, Constant) and node.dtype):
            return torch_type(named)
        types = (each.dtype for each in (node, *map(self._graph.__getitem__, node.reads)))
        floats = {torch_type(dtype) for dtype in types if not dtype.saturates}
        if any(source.holds for weight in node.weights() for source in weight.sources()):
            return torch.float32  # 16 bits would lose a small scale, and round to another step
        return floats.pop() if len(floats) == 1 else torch.float32

    def _convolution(self, node: Node, op: Conv | ConvTranspose) -> Callable[[Values], Tensor]:
        calls, window = self._variant.calls, op.window
        dtype = torch_type(self._graph[node.inputs[0]].dtype)
        hold, store = functools.partial(self._tensor, dtype), storing(node.dtype)
        lift = (1,) * (window.rank == 1)  # the height that a 1D layer gains
        weight = hold(op.weight.reshape(*op.weight.shape[:2], *lift, *window.kernel))
        bias = None if calls == "bare" else hold(op.bias)
        stride, dilation = lift + window.stride, lift + window.dilation
        sides = ((0, 0),) * len(lift) + window.padding
        padding = [before for before, _ in sides]
        explicit, crop = _padding_plan(node, op, sides)
        if explicit:
            padding = [0] * len(sides)
        grown, cropped = [max(amount, 0) for amount in explicit], [min(amount, 0) for amount in explicit]

        fused = calls == "fused" and _cudnn_fuses(node, self._graph)
        finish = evaluator(X if fused or calls == "bare" else node.epilogue, dtype, hold, in_place=True)
        geometry = (stride, padding, dilation, op.groups)

        def convolve(x: Tensor, values: Values) -> Tensor:
            if isinstance(op, ConvTranspose):
                extra = [before - after for before, after in sides]
                transposed = getattr(F, f"conv_transpose{len(sides)}d")
                if not explicit:
                    return transposed(x, weight, bias, stride, padding, extra, op.groups, dilation)
                y = F.pad(transposed(x, weight, None, stride, 0, 0, op.groups, dilation), grown)
                y = F.pad(y, cropped)
                return y if bias is None else y + bias.reshape(-1, *[1] * len(sides))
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
            return store(finish(y, values)[crop] if crop else finish(y, values))

        return layer


def _split_affine(node: Node) -> tuple[tuple[Weight, ...], Expr]:
    """A norm's weight and bias, which PyTorch's call for it takes, and the rest of its epilogue."""
    op, epilogue = node.op, node.epilogue
    match epilogue.trunk[2:3]:
        case (
            Call("add", (Call("mul", (_, Operand(Weight() as weight))), Operand(Weight() as bias))) as head,
        ) if (
            isinstance(op, GroupNorm | LayerNorm)
            and epilogue.uses[X] == epilogue.uses[epilogue.trunk[1]] == 1
        ):
            axes = (1,) if isinstance(op, GroupNorm) else op.axes
            if weight.shape == bias.shape == tuple(n if a in axes else 1 for a, n in enumerate(node.shape)):
                rest = epilogue.fold(
                    lambda leaf: leaf, lambda part, parts: X if part is head else call(part.function, *parts)
                )
                return (weight, bias), rest
    return (), epilogue


def _padding_plan(
    node: Node, op: Conv | ConvTranspose, sides: tuple[tuple[int, int], ...]
) -> tuple[list[int], tuple[slice, ...]]:
    """PyTorch pads both sides alike. Gives F.pad's argument if that is needed, and a crop of the result.

    Causal padding costs no copy: both sides get the larger padding, and a view drops the spare outputs.
    """
    if isinstance(op, ConvTranspose):
        steps = (1,) * (len(sides) - op.window.rank) + op.window.stride
        if all(a >= 0 and 0 <= a - b < step for (a, b), step in zip(sides, steps, strict=True)):
            return [], ()
        return [-amount for side in reversed(sides) for amount in side], ()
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
            return (graph[name].shape, graph[name].dtype) == (node.shape, node.dtype)
    return False
