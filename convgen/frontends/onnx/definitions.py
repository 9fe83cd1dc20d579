"""The bodies by which ONNX defines some ops in terms of others."""

from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import helper

from convgen.frontends.onnx.file import STANDARD_DOMAINS


def is_defined(node: onnx.NodeProto, opset: int) -> bool:
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(str(node.op_type), opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def definition(
    node: onnx.NodeProto, opset: int, types: Sequence[onnx.TypeProto]
) -> tuple[onnx.GraphProto, int]:
    """The node as a graph, with an input and an output for each of its own, and that graph's opset."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    fixed, by_context = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    # An op may be older than the first opset in which it can be spelt.
    version = max((v for v in (*fixed, *by_context) if v <= opset), default=min((*fixed, *by_context)))
    if version in by_context:
        serialised = [each.SerializeToString() for each in types]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), serialised
        )
    else:
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    body = onnx.FunctionProto.FromString(text)
    if not body.node:
        raise ValueError("ONNX has no definition for these inputs")
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
    attributes = {each.name: each for each in (*defaults, *node.attribute)}
    absent = set(body.input) - {
        formal for formal, given in zip(body.input, node.input, strict=False) if given
    }
    _bind(body.node, node.name or node.output[0], attributes, absent)
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(n) for n in end] for end in (body.input, body.output)
    )
    own_opset = next((each.version for each in body.opset_import if each.domain in STANDARD_DOMAINS), version)
    return onnx.GraphProto(node=body.node, input=inputs, output=outputs), own_opset


def _bind(
    nodes: Iterable[onnx.NodeProto],
    name: str,
    attributes: Mapping[str, onnx.AttributeProto],
    absent: set[str],
) -> None:
    for node in nodes:
        node.name = name
        node.input[:] = ["" if each in absent else each for each in node.input]
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in attributes:
                own_name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = own_name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
            else:
                _bind(attribute.g.node, name, attributes, absent)
