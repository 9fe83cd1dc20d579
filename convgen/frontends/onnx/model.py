"""A whole ONNX model to a spec: its inputs, its weights and its outputs."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from convgen.checkpoint import WeightSource, read_tensors
from convgen.dtypes import Array, DType
from convgen.errors import SpecError
from convgen.frontends.model import InputShapes, Model
from convgen.frontends.onnx.file import load_model, opset_of, read_tensor, without_functions
from convgen.frontends.onnx.folding import Folding
from convgen.frontends.onnx.walk import Walk
from convgen.frontends.spec.build import located
from convgen.frontends.spec.header import identifier_from
from convgen.frontends.writing.batch import write_with_free_batch
from convgen.frontends.writing.finish import Written, finish
from convgen.frontends.writing.inputs import given_shapes, with_batch
from convgen.frontends.writing.writer import SpecWriter
from convgen.shapes import Shape

DTYPES: dict[int, DType] = {
    onnx.TensorProto.FLOAT: DType.FLOAT32,
    onnx.TensorProto.FLOAT16: DType.FLOAT16,
    onnx.TensorProto.BFLOAT16: DType.BFLOAT16,
}


def read_onnx(source: Any, input: InputShapes | None = None, weights: WeightSource | None = None) -> Model:
    """`source` is a path or a ModelProto. `weights` binds graph inputs and replaces initializers, by name."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    origin, folder = (str(path), path.parent) if path else ("the ONNX model", None)
    with located(origin):
        model = load_model(path) if path else source
        opset, graph = opset_of(model), without_functions(model).graph
        constants = _constants(graph, folder, weights)
    name = identifier_from(path.stem if path else graph.name)
    # A copy, since the file or the proto may change before a call asks for another size.
    inputs = [info for info in graph.input if info.name not in constants]
    copy = onnx.GraphProto(name=name, node=graph.node, input=inputs, output=graph.output)
    return _model(origin, folder and folder.absolute(), copy, opset, constants, input)


def _model(
    origin: str,
    folder: Path | None,
    graph: onnx.GraphProto,
    opset: int,
    constants: dict[str, Array],
    input: InputShapes | None,
) -> Model:
    with located(origin):
        dtype, shapes = _dtype(graph.input, graph.output), _shapes(graph.input, input)
        batch = (*next(iter(shapes.values())), 1)[0]
        exported = next((dim.dim_value or None for dim in graph.input[0].type.tensor_type.shape.dim), None)
        written = write_with_free_batch(
            _Translation(graph, opset, folder, constants, dtype, shapes, exported).write, batch, origin
        )
    resized = partial(_model, origin, folder, graph, opset, constants)
    return Model({"name": graph.name, **written.tables}, written.weights, origin, folder, resized)


@dataclass(frozen=True)
class _Translation:
    graph: onnx.GraphProto
    opset: int
    folder: Path | None
    constants: dict[str, Array]
    dtype: DType
    shapes: dict[str, Shape]
    exported_batch: int | None

    def write(self, batch: int, fixed: bool) -> Written:
        outputs = list(dict.fromkeys(info.name for info in self.graph.output))
        writer = SpecWriter(self.dtype, None if fixed else batch, outputs if len(outputs) > 1 else ["output"])
        walk = Walk(writer, Folding(self.opset, self.folder), batch, None if fixed else self.exported_batch)
        for name, array in self.constants.items():
            walk.bind(name, array)
        for name, shape in with_batch(self.shapes, batch).items():
            walk.values[name] = writer.input(name, shape)
        results = walk.run(self.graph, outputs)
        return finish(writer, dict(zip(outputs, results, strict=True)) if len(outputs) > 1 else results[0])


def _constants(graph: onnx.GraphProto, folder: Path | None, weights: WeightSource | None) -> dict[str, Array]:
    if graph.sparse_initializer:
        raise SpecError("sparse initializers are not supported")
    constants = {tensor.name: read_tensor(tensor, folder) for tensor in graph.initializer}
    if weights is None:
        return constants
    types = {info.name: info.type.tensor_type.elem_type for info in graph.input}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    if not (given := read_tensors(weights, types)) and weights:
        logging.getLogger("convgen").warning(
            "convgen: no key of the weights names an input or initializer of the model, so they are not used"
        )
    for name, array in given.items():
        if name in constants and array.shape != constants[name].shape:
            raise SpecError(f"weights: {name!r} is {array.shape}, but the model's is {constants[name].shape}")
        if types[name] not in helper.get_all_tensor_dtypes():
            raise SpecError(f"weights: the input {name!r} is no tensor")
        constants[name] = array.astype(helper.tensor_dtype_to_np_dtype(types[name]))
    return constants


def _dtype(inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> DType:
    """A net computes in one type, that of its inputs."""
    if not inputs:
        raise SpecError("it has no input, or weights= binds them all")
    first = inputs[0].type.tensor_type.elem_type
    for info in inputs:
        if (own := info.type.tensor_type.elem_type) not in DTYPES or own != first:
            raise SpecError(
                f"the input {info.name!r} is {_type_name(info)}; the inputs must all be float32, all float16 "
                "or all bfloat16, unless weights= gives their values"
            )
    indices = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    for info in outputs:
        if info.type.tensor_type.elem_type not in (first, onnx.TensorProto.UNDEFINED, *indices):
            raise SpecError(f"the output {info.name!r} is {_type_name(info)}, but the net is {DTYPES[first]}")
    return DTYPES[first]


def _type_name(info: onnx.ValueInfoProto) -> str:
    element = info.type.tensor_type.elem_type
    is_known = element in helper.get_all_tensor_dtypes()
    return str(helper.tensor_dtype_to_np_dtype(element)) if is_known else "no tensor"


def _shapes(inputs: Sequence[onnx.ValueInfoProto], input: InputShapes | None) -> dict[str, Shape]:
    given = given_shapes(input, [info.name for info in inputs])
    declared = {info.name: info.type.tensor_type for info in inputs}
    symbols: dict[str, int] = {}
    for name, shape in given.items():
        dims = declared[name].shape.dim
        if declared[name].HasField("shape") and len(shape) != max(len(dims), 1):
            raise SpecError(f"the input {name!r} has {len(dims)} axes, not {len(shape)}")
        symbols |= {dim.dim_param: size for dim, size in zip(dims, shape, strict=False) if dim.dim_param}
    return {name: given.get(name) or _declared(name, tensor, symbols) for name, tensor in declared.items()}


def _declared(name: str, tensor: onnx.TypeProto.Tensor, symbols: Mapping[str, int]) -> Shape:
    """A batch that is left open is 1."""
    sizes = [
        dim.dim_value
        if dim.dim_value > 0
        else symbols.get(dim.dim_param, dim.dim_param or "?" if axis else 1)
        for axis, dim in enumerate(tensor.shape.dim)
    ]
    if any(dim.HasField("dim_value") and dim.dim_value == 0 for dim in tensor.shape.dim):
        raise SpecError(f"the input {name!r} is empty")
    if not tensor.HasField("shape") or any(isinstance(size, str) for size in sizes):
        raise SpecError(f"the input {name!r} has open sizes, {sizes}; give them with input= or --input-shape")
    return tuple(map(int, sizes))
