"""A whole ONNX model to a spec: its inputs, its weights and its outputs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from convgen.checkpoint import WeightSource, read_tensors, spare_shapes
from convgen.errors import SpecError
from convgen.frontends.importing.attempts import bounded, warn_of_bounds, with_fixed_batch, with_free_batch
from convgen.frontends.importing.finish import Written, finish
from convgen.frontends.importing.inputs import Inputs, given_shapes
from convgen.frontends.importing.refusals import TooLarge
from convgen.frontends.importing.symbols import Symbols
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.model import InputShapes, Model, Sizes
from convgen.frontends.onnx.dtypes import declared_type
from convgen.frontends.onnx.file import (
    embed_external_data,
    load_model,
    opset_of,
    read_tensor,
    without_functions,
)
from convgen.frontends.onnx.folding import Folding
from convgen.frontends.onnx.importer import OnnxImporter
from convgen.frontends.onnx.inputs import inputs_of
from convgen.frontends.spec.build import located
from convgen.frontends.spec.header import identifier_from
from convgen.ir.dtypes import Array, DType
from convgen.ir.shapes import UNBOUNDED, Shape


def read_onnx(
    source: Any,
    input: InputShapes | None = None,
    weights: WeightSource | None = None,
    sizes: Sizes | None = None,
) -> Model:
    """`source` is a path or a ModelProto. `weights` binds graph inputs and replaces initializers, by name."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    origin, folder = (str(path), path.parent) if path else ("the ONNX model", None)
    with located(origin):
        model = load_model(path) if path else source
        opset, graph = opset_of(model), without_functions(model).graph
        constants = _constants(graph, path, weights)
        # A copy, since the file or the proto may change before a call asks for another size.
        name = identifier_from(path.stem if path else graph.name)
        inputs = [info for info in graph.input if info.name not in constants]
        copy = onnx.GraphProto(name=name, node=graph.node, input=inputs, output=graph.output)
        embed_external_data(copy, path)
        if not inputs:
            raise SpecError("it has no input, or weights= binds them all")
        for info in inputs:
            declared_type("input", info)  # a weight that was left out has a better error than its shape gives
        given = inputs_of(inputs, input, sizes)
    return _Source(origin, folder and folder.absolute(), copy, opset, constants).model(given)


@dataclass(frozen=True)
class _Source:
    origin: str
    folder: Path | None
    graph: onnx.GraphProto
    opset: int
    constants: dict[str, Array]

    def model(self, inputs: Inputs) -> Model:
        graph = self.graph
        with located(self.origin):
            types = {info.name: declared_type("input", info) for info in graph.input}
            written = _Import(graph, self.opset, self.constants, types, inputs).written()
        warn_of_bounds(written, self.origin)
        tables = {"name": graph.name, **bounded(written, inputs.batches).tables}
        return Model(tables, written.weights, self.origin, self.folder, partial(self._resized, inputs))

    def _resized(self, compiled: Inputs, input: InputShapes) -> Model:
        """For a call. An exporter builds the sizes that it states into nodes, so only open ones vary."""
        shapes = given_shapes(input, list(compiled.shapes))
        changed = [
            (axis, info.name)
            for info in self.graph.input
            for axis, dim in enumerate(info.type.tensor_type.shape.dim)
            if dim.dim_value > 0 and shapes[info.name][axis] != compiled.shapes[info.name][axis]
        ]
        axis, name = max(changed, default=(0, ""))
        if axis == 0:  # a stated batch may change where the model treats its samples alike
            model = self.model(Inputs(shapes, compiled.sizes, UNBOUNDED))
            if not changed or not model.tables.get("fixed_batch"):
                return model
        raise SpecError(
            f"{self.origin} states the size of axis {axis} of {name!r}; export it with that axis open or, "
            "if it suits other sizes as it is, pass input= or --input-shape"
        )


@dataclass(frozen=True)
class _Import:
    """A model at given input shapes."""

    graph: onnx.GraphProto
    opset: int
    constants: dict[str, Array]
    types: dict[str, DType]
    inputs: Inputs

    def written(self) -> Written:
        dims = self.graph.input[0].type.tensor_type.shape.dim
        stated = dims[0].dim_value if dims and dims[0].dim_value > 0 else None
        batch, sizes = self.inputs.batch, self.inputs.sizes
        written = with_free_batch(partial(self._write, exported=stated), batch, sizes)
        if not written and not stated and not self._fits(max(batch, 2)):
            # The model leaves its batch open, but its constant shapes may have been written for one sample.
            written = with_free_batch(partial(self._write, exported=1), batch, sizes)
        return written or with_fixed_batch(self._write, batch, sizes)

    def _fits(self, batch: int) -> bool:
        """Whether the model has a meaning of its own at this batch."""
        usual = (self.inputs.batch,)
        shapes = {name: (batch, *s[1:]) if s[:1] == usual else s for name, s in self.inputs.typical.items()}
        try:
            replace(self, inputs=Inputs.of(shapes))._write(Symbols())
        except SpecError as error:
            return isinstance(error, TooLarge)
        return True

    def _write(self, symbols: Symbols, exported: int | None = None) -> Written:
        outputs = list(dict.fromkeys(info.name for info in self.graph.output))
        writer = SpecWriter(symbols, outputs if len(outputs) > 1 else ["output"], may_pad=True)
        importer = OnnxImporter(writer, Folding(self.opset), exported)
        for name, array in self.constants.items():
            importer.bind(name, array)
        for name, shape in self.inputs.shapes.items():
            importer.values[name] = writer.input(name, shape, self.types[name])
        results = importer.run(self.graph, outputs)
        for info in self.graph.output:
            if info.type.tensor_type.elem_type != onnx.TensorProto.UNDEFINED:
                with writer.giving(declared_type("output", info)):
                    results[outputs.index(info.name)] = writer.cast(results[outputs.index(info.name)])
        return finish(writer, dict(zip(outputs, results, strict=True)) if len(outputs) > 1 else results[0])


def _constants(graph: onnx.GraphProto, path: Path | None, weights: WeightSource | None) -> dict[str, Array]:
    if graph.sparse_initializer:
        raise SpecError("sparse initializers are not supported")
    constants = {tensor.name: read_tensor(tensor, path) for tensor in graph.initializer}
    if weights is None:
        return constants
    types = {info.name: info.type.tensor_type.elem_type for info in graph.input}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    given, spare = read_tensors(weights, types), spare_shapes(weights, types)
    if spare and not given:
        raise SpecError("weights: no key names an input or an initializer of the model; use its own names")
    _refuse_renamed(spare, {name: array.shape for name, array in constants.items() if name not in given})
    for name, array in given.items():
        if name in constants and array.shape != constants[name].shape:
            raise SpecError(f"weights: {name!r} is {array.shape}, but the model's is {constants[name].shape}")
        if types[name] not in helper.get_all_tensor_dtypes():
            raise SpecError(f"weights: the input {name!r} is no tensor")
        constants[name] = _converted(name, array, helper.tensor_dtype_to_np_dtype(types[name]))
    return constants


def _refuse_renamed(spare: Mapping[str, Shape], kept: Mapping[str, Shape]) -> None:
    """An exporter renames the filters that it folds or transposes, so a state dict replaces only some."""
    filters = {form: name for name, shape in kept.items() if len(shape) > 1 for form in (shape[::-1], shape)}
    for key, shape in spare.items():
        if shape in filters:
            raise SpecError(
                f"weights: {key!r} names nothing in the model, which would keep its own {filters[shape]!r} "
                "of that size; use the model's names, leave that key out, or export it with these weights"
            )


def _converted(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """A float may round, but neither overflow nor become another whole number."""
    if array.dtype == DType.FLOAT8_E4M3FN.numpy != dtype:
        raise SpecError(f"weights: {name!r} is quantised, as {array.dtype}, but the model's is {dtype}")
    with np.errstate(all="ignore"):
        stored = array.astype(dtype)
    if not (stored == array if dtype.kind in "biu" else np.isfinite(stored) == np.isfinite(array)).all():
        raise SpecError(f"weights: {name!r} has a value that the model's {dtype} cannot hold")
    return stored
