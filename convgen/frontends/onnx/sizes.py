"""Arithmetic on shapes, with the batch and the named sizes as symbols.

Such a node is folded like any other, at the typical sizes. Beside its result go its symbols: an array of
objects, with a `Size` for each element that a call decides and a plain number for each other. A float that
follows from a named size is a `Real`, and a truth is 0 or 1.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import onnx

from convgen.frontends.importing import reals
from convgen.frontends.importing.extents import Extents, plain
from convgen.frontends.importing.reals import NoSize, Real, Rounding
from convgen.frontends.importing.symbols import Symbols, has_batch, is_below, magnitude
from convgen.frontends.onnx.folding import SHORT, Folding
from convgen.ir.dtypes import Array
from convgen.ir.size import Size, maximum, minimum

# These move the elements of some of their inputs, and compute none.
_MOVED_INPUTS = {"Concat": slice(None), "Where": slice(1, None), "ScatterND": slice(None, None, 2)}
_MOVED_INPUTS |= dict.fromkeys(
    "Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split(),  # noqa: SIM905
    slice(1),
)
_EXACT_TYPES = (np.int32, np.int64, np.float32, np.float64, np.bool)  # for any size
_ON_REALS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
_ROUNDINGS: dict[str, Rounding] = {"Floor": "floor", "Ceil": "ceil", "Round": "round"}


class SizeArithmetic:
    def __init__(self, unknowns: Symbols, folding: Folding) -> None:
        self._unknowns, self._folding = unknowns, folding
        self.symbols: dict[str, Array] = {}  # of the constants that a call decides, by name
        below = self._below
        # Each gives one element from whole numbers and sizes, or None if it cannot.
        self._rules: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("Cast", "CastLike", *_ROUNDINGS), lambda a, *like: a),
            "Add": operator.add,
            "Sub": operator.sub,
            "Mul": operator.mul,
            "Neg": operator.neg,
            "Abs": magnitude,
            "Sign": lambda a: below(0, a) - below(a, 0),
            "Div": lambda a, b: reals.quotient(a, b, "trunc") if self._is_divisor(b, a) else None,
            "Mod": lambda a, b: a % b if self._is_divisor(b, a) else None,
            "Min": lambda *sizes: reduce(minimum, sizes),
            "Max": lambda *sizes: reduce(maximum, sizes),
            "Equal": lambda a, b: 1 - below(a, b) - below(b, a),
            "Less": below,
            "Greater": lambda a, b: below(b, a),
            "LessOrEqual": lambda a, b: 1 - below(b, a),
            "GreaterOrEqual": lambda a, b: 1 - below(a, b),
            "Not": lambda a: 1 - a,
            "And": minimum,
            "Or": maximum,
            "Xor": lambda a, b: magnitude(a - b),
            "Where": lambda truth, a, b: b + truth * (a - b),
        }

    def is_named(self, name: str) -> bool:
        """Whether a constant follows from a named size."""
        return any(map(_is_named, self.symbols.get(name, np.empty(0)).flat))

    def measure(self, node: onnx.NodeProto, shape: Extents) -> None:
        """For Shape or Size, of a tensor."""
        ends = {attribute.name: attribute.i for attribute in node.attribute}
        sizes = np.array([plain(size) for size in shape], object)[ends.get("start") : ends.get("end")]
        self._keep(node.output[0], sizes if node.op_type == "Shape" else prod(sizes))

    def follow(self, node: onnx.NodeProto, inputs: dict[str, Array], results: Sequence[Array]) -> None:
        """For a node that has been folded. Without a rule for it, the batch is settled; else it is NoSize."""
        if self.symbols.keys().isdisjoint(inputs):
            return
        found: Sequence[Any] = ()
        is_chosen_by_call = node.op_type == "Where" and self.is_named(node.input[0])
        if all(array.size <= SHORT for array in (*inputs.values(), *results)):
            if node.op_type in _MOVED_INPUTS and not is_chosen_by_call:
                found = self._moved(node, inputs)
            elif node.op_type in self._rules and (
                results[0].dtype in _EXACT_TYPES or "Cast" not in node.op_type
            ):
                found = [self._computed(node, inputs, results[0])]
            elif (
                node.op_type == "ReduceProd"
                and results[0].size == 1
                and inputs[node.input[0]].dtype.kind == "i"
            ):
                self.settle(*node.input[1:])
                found = [np.full(results[0].shape, prod(self._of(node.input[0], inputs).flat), object)]
        if not found:
            self._settle_batch(*inputs)
        for name, symbols in zip(node.output, found, strict=False):
            self._keep(name, symbols)

    def rename(self, old: str, new: str) -> None:
        self._keep(new, self.symbols.get(old, ()))

    def settle(self, *names: str) -> None:
        """These constants are used as the numbers that they are at the typical sizes."""
        for name in names:
            for size in self.symbols.pop(name, np.empty(0)).flat:
                self._unknowns.settle(size.source if isinstance(size, Real) else size)

    def _settle_batch(self, *names: str) -> None:
        if any(map(self.is_named, names)):
            raise NoSize
        self.settle(*names)

    def _below(self, left: Size | int, right: Size | int) -> Size | int:
        is_decided_now = has_batch(left) or has_batch(right)
        return int(self._unknowns.less(left, right)) if is_decided_now else is_below(left, right)

    def _is_divisor(self, divisor: Size, dividend: Size) -> bool:
        if has_batch(dividend) or has_batch(divisor):
            return dividend.least >= 0 and divisor.least >= 0 and bool(divisor)
        return self._unknowns.less(0, divisor)

    def _moved(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> list[Any]:
        """The node is run on the positions of its elements."""
        moved, others = node.input[_MOVED_INPUTS[node.op_type]], list(node.input)
        del others[_MOVED_INPUTS[node.op_type]]
        if not set(moved).isdisjoint(others):
            return []
        self._settle_batch(*others)
        elements: list[Any] = []
        positions = dict(inputs)
        for name in moved:
            positions[name] = len(elements) + np.arange(inputs[name].size).reshape(inputs[name].shape)
            elements.extend(self._of(name, inputs).flat)
        return [np.array(elements, object)[result] for result in self._folding.fold(node, positions)]

    def _computed(self, node: onnx.NodeProto, inputs: dict[str, Array], result: Array) -> Any:
        op, is_float = node.op_type, result.dtype.kind == "f"
        keeps_sign = any(attribute.name == "fmod" and attribute.i for attribute in node.attribute)

        def element(known: Any, *operands: Any) -> Any:
            if not any(isinstance(operand, Size | Real) for operand in operands):
                return known
            is_named = any(map(_is_named, operands))
            if is_named and is_float and op in _ON_REALS:
                return reals.combined(self._unknowns, _ON_REALS[op], *operands)
            if "Cast" in op and isinstance(operands[0], Real) and operands[0].dtype == result.dtype:
                return operands[0]
            wholes = [self._whole(op, operand, result.dtype) for operand in operands]
            if None not in wholes and not (keeps_sign and wholes[0].least < 0):
                found = self._rules[op](*wholes)
                if found is not None and not (is_float and op == "Div" and found * wholes[1] != wholes[0]):
                    found = plain(
                        self._below(0, magnitude(found)) if "Cast" in op and result.dtype == bool else found
                    )
                    if not (is_float and _is_named(found)):
                        return found
                    if not has_batch(found):
                        return Real(found, result.dtype)
            if is_named:
                raise NoSize
            for operand in operands:
                self._unknowns.settle(operand)
            return known

        operands = [self._of(name, inputs) for name in node.input[: 1 if op == "CastLike" else None]]
        return np.frompyfunc(element, 1 + len(operands), 1)(result, *operands)

    def _whole(self, op: str, operand: Any, result: np.dtype[Any]) -> Any:
        """As a `Size`, rounded if the op does that. None if it is no whole number."""
        if not isinstance(operand, Real):
            is_whole = isinstance(operand, Size) or float(operand).is_integer()
            return Size.of(operand if isinstance(operand, Size) else int(operand)) if is_whole else None
        how = "trunc" if "Cast" in op and result.kind == "i" else _ROUNDINGS.get(op)
        return operand.rounded(self._unknowns, how) if how else operand.whole(self._unknowns)

    def _of(self, name: str, inputs: Mapping[str, Array]) -> Array:
        return self.symbols.get(name, inputs[name].astype(object))

    def _keep(self, name: str, elements: Any) -> None:
        symbols = np.asarray(elements, object)
        if any(isinstance(element, Size | Real) for element in symbols.flat):
            self.symbols[name] = symbols


def _is_named(element: Any) -> bool:
    return isinstance(element, Real) or (isinstance(element, Size) and element.is_open)
