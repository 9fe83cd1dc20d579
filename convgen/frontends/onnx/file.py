"""Reading an ONNX file that nobody vouches for."""

import functools
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, inliner, numpy_helper

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.onnx.external_data import external_bytes
from convgen.ir.dtypes import Array

OLDEST_OPSET = 7
STANDARD_DOMAINS = ("", "ai.onnx")


def load_model(path: Path) -> onnx.ModelProto:
    """Without its external data, which is read tensor by tensor."""
    try:
        if path.stat().st_size > limits.ONNX_BYTES:
            raise SpecError(f"larger than the limit for an ONNX file, {limits.ONNX_BYTES:,} bytes")
        return onnx.load_model(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise SpecError(str(error.strerror)) from None
    except DecodeError:
        raise SpecError("not an ONNX model, or one that is cut short; export or copy it again") from None


def opset_of(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not model.graph.output or not model.opset_import:
        raise SpecError("not an ONNX model, or one that is cut short: it lacks its outputs or its opset")
    newest = onnx.defs.onnx_opset_version()
    opset: int = versions[0] if versions else newest
    if opset < OLDEST_OPSET:
        raise SpecError(f"opset {opset} is too old; raise it to 9 or later with onnx.version_converter")
    if opset > newest:
        raise SpecError(f"opset {opset} is newer than the onnx package knows, {newest}; upgrade that")
    return opset


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its local functions inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @functools.cache
    def size_of(key: tuple[str, str, str]) -> int:
        return count(functions[key]) if key in functions else 1

    def count(body: onnx.GraphProto | onnx.FunctionProto) -> int:
        calls = sum(size_of((node.domain, node.op_type, node.overload)) for node in body.node)
        branches = (a.g for node in body.node for a in node.attribute if a.HasField("g"))
        return calls + sum(map(count, branches))

    try:
        # Counted first, since functions that call each other twice inline to an exponential size.
        if len(model.graph.node) > limits.ONNX_NODES or count(model.graph) > limits.ONNX_NODES:
            raise SpecError(f"it passes the limit of {limits.ONNX_NODES:,} nodes")
        return inliner.inline_local_functions(model) if functions else model
    except RecursionError:
        raise SpecError("its local functions call themselves, or nest too deeply") from None
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise SpecError(f"cannot inline its local functions: {error}") from None


def read_tensor(tensor: onnx.TensorProto, path: Path | None = None) -> Array:
    """`path` is the model's, for external data."""
    try:
        if external_data_helper.uses_external_data(tensor):
            content = external_bytes(tensor, path)
            tensor = onnx.TensorProto(
                name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=content
            )
        return numpy_helper.to_array(tensor)
    except (SpecError, OSError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise SpecError(f"cannot read the tensor {tensor.name!r}: {error}") from None


def embed_external_data(graph: onnx.GraphProto, path: Path | None) -> None:
    """That of its attributes and branches, so that no file is needed later."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(read_tensor(tensor, path), tensor.name))
    for attribute in attributes:
        if attribute.HasField("g"):
            embed_external_data(attribute.g, path)
