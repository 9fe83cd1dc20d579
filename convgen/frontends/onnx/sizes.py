"""Arithmetic on shapes, with the batch as a symbol.

Such a node is folded like any other, at the typical batch. Beside its result go its symbols: an array of
objects, with a `Size` for each element that depends on the batch and a plain number for each other.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx

from convgen.frontends.importing.batch import FreeBatch
from convgen.frontends.importing.extents import Extents, plain
from convgen.frontends.onnx.folding import SHORT, Folding
from convgen.ir.dtypes import Array
from convgen.ir.size import Size, maximum, minimum

# These move the elements of some of their inputs, and compute none.
_MOVED_INPUTS = {"Concat": slice(None), "Where": slice(1, None), "ScatterND": slice(None, None, 2)}
_MOVED_INPUTS |= dict.fromkeys(
    "Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split(),  # noqa: SIM905
    slice(1),
)
_EXACT_TYPES = (np.int32, np.int64, np.float32, np.float64)  # for any size


class SizeArithmetic:
    def __init__(self, batch: FreeBatch, folding: Folding) -> None:
        self.batch, self._folding = batch, folding
        self.symbols: dict[str, Array] = {}  # of the constants that depend on the batch, by name
        # Each gives one element from whole numbers and sizes, or None if it cannot.
        self._rules: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("Cast", "Floor", "Ceil", "Round"), plain),
            "Add": operator.add,
            "Sub": operator.sub,
            "Mul": operator.mul,
            "Neg": operator.neg,
            "Div": lambda a, b: a // b if _are_natural(a, b) else None,
            "Mod": lambda a, b: a % b if _are_natural(a, b) else None,
            "Min": lambda first, *rest: minimum(first, *rest) if len(rest) == 1 else None,
            "Max": lambda first, *rest: maximum(first, *rest) if len(rest) == 1 else None,
            "Equal": batch.equal,
            "Less": batch.less,
            "Greater": lambda a, b: batch.less(b, a),
            "LessOrEqual": lambda a, b: not batch.less(b, a),
            "GreaterOrEqual": lambda a, b: not batch.less(a, b),
        }

    def measure(self, node: onnx.NodeProto, shape: Extents) -> None:
        """For Shape or Size, of a tensor."""
        ends = {attribute.name: attribute.i for attribute in node.attribute}
        sizes = np.array([plain(size) for size in shape], object)[ends.get("start") : ends.get("end")]
        self._keep(node.output[0], sizes if node.op_type == "Shape" else prod(sizes))

    def follow(self, node: onnx.NodeProto, inputs: dict[str, Array], results: Sequence[Array]) -> None:
        """For a node that has been folded. Without a rule for it, its inputs are settled."""
        if self.symbols.keys().isdisjoint(inputs):
            return
        found: Sequence[Any] = ()
        if all(array.size <= SHORT for array in (*inputs.values(), *results)):
            if node.op_type in _MOVED_INPUTS:
                found = self._moved(node, inputs)
            elif node.op_type in self._rules and (results[0].dtype in _EXACT_TYPES or node.op_type != "Cast"):
                found = [self._computed(node, inputs, results[0])]
            elif (
                node.op_type == "ReduceProd"
                and results[0].size == 1
                and inputs[node.input[0]].dtype.kind == "i"
            ):
                self.settle(*node.input[1:])
                found = [np.full(results[0].shape, prod(self._of(node.input[0], inputs).flat), object)]
        if not found:
            self.settle(*inputs)
        for name, symbols in zip(node.output, found, strict=False):
            self._keep(name, symbols)

    def rename(self, old: str, new: str) -> None:
        self._keep(new, self.symbols.get(old, ()))

    def settle(self, *names: str) -> None:
        """These constants are used as the numbers that they are at the typical batch."""
        for name in names:
            for size in self.symbols.pop(name, np.empty(0)).flat:
                self.batch.settle(size)

    def _moved(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> list[Any]:
        """The node is run on the positions of its elements."""
        moved, others = node.input[_MOVED_INPUTS[node.op_type]], list(node.input)
        del others[_MOVED_INPUTS[node.op_type]]
        if not set(moved).isdisjoint(others):
            return []
        self.settle(*others)
        elements: list[Any] = []
        positions = dict(inputs)
        for name in moved:
            positions[name] = len(elements) + np.arange(inputs[name].size).reshape(inputs[name].shape)
            elements.extend(self._of(name, inputs).flat)
        return [np.array(elements, object)[result] for result in self._folding.fold(node, positions)]

    def _computed(self, node: onnx.NodeProto, inputs: dict[str, Array], result: Array) -> Any:
        rule, is_float = self._rules[node.op_type], result.dtype.kind == "f"

        def element(known: Any, *operands: Any) -> Any:
            if not any(isinstance(operand, Size) for operand in operands):
                return known
            if all(isinstance(operand, Size) or float(operand).is_integer() for operand in operands):
                sizes = [Size.of(each if isinstance(each, Size) else int(each)) for each in operands]
                found = rule(*sizes)
                if found is not None and not (
                    is_float and node.op_type == "Div" and found * sizes[1] != sizes[0]
                ):
                    return plain(found)
            for operand in operands:
                self.batch.settle(operand)
            return known

        operands = [self._of(name, inputs) for name in node.input]
        return np.frompyfunc(element, 1 + len(operands), 1)(result, *operands)

    def _of(self, name: str, inputs: Mapping[str, Array]) -> Array:
        return self.symbols.get(name, inputs[name].astype(object))

    def _keep(self, name: str, elements: Any) -> None:
        symbols = np.asarray(elements, object)
        if any(isinstance(element, Size) for element in symbols.flat):
            self.symbols[name] = symbols


def _are_natural(dividend: Size, divisor: Size) -> bool:
    """Only then do ONNX and Python round a quotient alike."""
    return dividend.least >= 0 and divisor.least >= 0 and bool(divisor)
