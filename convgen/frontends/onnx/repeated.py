"""Constants that are repeated for every sample, such as a mask of ones and the positions that follow from it.

They are folded like other constants, but for one sample, as long as the batch stays alone on axis 0.
"""

from collections.abc import Mapping

import numpy as np
import onnx

from convgen.frontends.importing.extents import batch_axis, per_sample
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.onnx.folding import FOLDABLE, Folding
from convgen.ir.dtypes import Array
from convgen.ir.shapes import is_open
from convgen.ir.size import BATCH

# Their last input is a shape, which may hold the batch.
_SHAPED = ("ConstantOfShape", "Expand", "Reshape", "Tile")
# If one of these leaves the batch where it was, it has kept the samples apart.
_OTHERS = FOLDABLE - frozenset(
    """DequantizeLinear EyeLike GatherElements GatherND Pad QuantizeLinear ScatterElements ScatterND Shape
    Size Softmax Trilu""".split()  # noqa: SIM905
)


class RepeatedConstants:
    def __init__(self, folding: Folding, symbols: Mapping[str, Array]) -> None:
        self._folding, self._symbols = folding, symbols
        self._samples: dict[str, Array] = {}

    def fold(self, node: onnx.NodeProto, inputs: Mapping[str, Value]) -> list[Array] | None:
        """One sample of each result, if those are repeated constants."""
        arrays = {name: self._samples.get(name, value) for name, value in inputs.items()}
        sized = [name for name in node.input if name in self._symbols]
        if node.op_type not in _OTHERS or any(isinstance(array, Tensor) for array in arrays.values()):
            return None
        known = {name: np.asarray(array) for name, array in arrays.items()}
        if sized:
            if not self._leads_with_batch(node, known, sized):
                return None
            known[sized[0]] = np.array(per_sample(self._symbols[sized[0]]), np.int64)
        elif self._samples.keys().isdisjoint(inputs) or not self._keeps_batch(node, known):
            return None
        results = self._folding.fold(node, known)
        if any(result.shape[:1] != (1,) for result in results):
            return None
        self._samples.update(zip(node.output, results, strict=True))
        return results

    def _leads_with_batch(self, node: onnx.NodeProto, known: Mapping[str, Array], sized: list[str]) -> bool:
        if node.op_type not in _SHAPED or sized != [node.input[-1]]:
            return False
        shape, data = self._symbols[sized[0]].tolist(), node.input[0]
        if shape[0] != BATCH or batch_axis(shape) != 0 or any(map(is_open, shape)):
            return False
        if data in self._samples:
            return node.op_type == "Reshape" or (node.op_type == "Expand" and known[data].ndim == len(shape))
        return node.op_type != "Reshape" and known[data].ndim <= len(shape)

    def _keeps_batch(self, node: onnx.NodeProto, known: Mapping[str, Array]) -> bool:
        if node.op_type == "CumSum" and not known[node.input[1]] % known[node.input[0]].ndim:
            return False
        return self._folding.keeps_batch(node, known, self._samples)
