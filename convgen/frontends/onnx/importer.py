"""An ONNX graph's nodes as layers. The importer goes on past a refusal, so that one error names them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx
from onnx import checker, helper
from onnx.shape_inference import InferenceError

from convgen.errors import SpecError
from convgen.frontends.importing.extents import BatchAxis
from convgen.frontends.importing.padded import UNKNOWN_LENGTH
from convgen.frontends.importing.reals import NoSize
from convgen.frontends.importing.refusals import MALFORMED, UNSUPPORTED, TooLarge, refuse
from convgen.frontends.importing.symbols import NeedsFixedBatch
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.onnx.counting import as_tensor
from convgen.frontends.onnx.definitions import definition, is_defined
from convgen.frontends.onnx.dtypes import result_type
from convgen.frontends.onnx.file import STANDARD_DOMAINS, read_tensor
from convgen.frontends.onnx.folding import FOLDABLE, Folding
from convgen.frontends.onnx.node import CONVERTERS, Node
from convgen.frontends.onnx.qlinear import WHOLE_SUMS, spelt_out
from convgen.frontends.onnx.quantization import CONVERSIONS, check_constants, remember_codes
from convgen.frontends.onnx.repeated import RepeatedConstants
from convgen.frontends.onnx.sizes import SizeArithmetic
from convgen.ir.dtypes import EIGHT_BITS, FLOATS, Array, DType

_INVALID = (checker.ValidationError, InferenceError, onnx.defs.SchemaError, *MALFORMED)
_REMEDY = (
    "Export the model with other ops in their place (docs/onnx.md lists those that convgen takes), or cut it "
    "before them with onnx.utils.extract_model, and run the rest elsewhere."
)


class Lost(Enum):
    """A value that follows from a refused node, and whose shape is not known."""

    TENSOR = auto()
    CONSTANT = auto()


class OnnxImporter:
    def __init__(self, writer: SpecWriter, folding: Folding, exported_batch: int | None) -> None:
        """A model that was exported for one batch has that as a number in its constant shapes."""
        self.writer, self.folding, self.exported_batch = writer, folding, exported_batch
        self.values: dict[str, Value | Lost] = {}
        self._sizes = SizeArithmetic(writer.symbols, folding)
        self._repeated = RepeatedConstants(folding, self._sizes.symbols)
        self._refusals: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._context = checker.C.CheckerContext()
        self._context.ir_version, self._context.opset_imports = onnx.IR_VERSION, {"": folding.opset}

    def bind(self, name: str, stored: Array) -> None:
        self.values[name] = stored
        self.writer.know(name, stored)
        self.folding.allow_for(stored)

    def run(self, graph: onnx.GraphProto, outputs: Sequence[str]) -> list[Value]:
        self._walk(graph, outputs)
        refuse(self._refusals, _REMEDY)
        return [self.operand(name) for name in outputs if not isinstance(self.values[name], Lost)]

    def operand(self, name: str) -> Value:
        """A value that is computed with. If it follows from a named size, layers give it."""
        value = self.values[name]
        assert not isinstance(value, Lost)
        if self._sizes.is_named(name):
            return as_tensor(self.writer, self._sizes.symbols[name], self.writer.stated_type(value))
        self._sizes.settle(name)
        return value

    def _walk(self, graph: onnx.GraphProto, outputs: Sequence[str]) -> list[Value | Lost]:
        needed, kept = set(outputs), []
        for node in reversed(list(spelt_out(graph.node, outputs, self.folding.opset))):
            if needed.intersection(node.output):
                needed.update(_reads(node))
                kept.append(node)
        for node in reversed(kept):
            if branch := self._branch_taken(node):
                for tensor in branch.initializer:
                    self.bind(tensor.name, read_tensor(tensor))
                names = [info.name for info in branch.output]
                self.values.update(zip(node.output, self._walk(branch, names), strict=False))
                for outer, inner in zip(node.output, names, strict=False):
                    self._sizes.rename(inner, outer)
            else:
                self._visit(node, needed)
        if missing := [name for name in outputs if name not in self.values]:
            raise SpecError(f"nothing computes its output {missing[0]!r}")
        return [self.values[name] for name in outputs]

    def _branch_taken(self, node: onnx.NodeProto) -> onnx.GraphProto | None:
        """Of an If on a constant, as PyTorch writes for a squeeze of an axis whose size is open."""
        is_if = node.op_type == "If" and node.domain in STANDARD_DOMAINS and len(node.input) == 1
        if not is_if or not isinstance(condition := self.values.get(node.input[0]), np.ndarray):
            return None
        self._sizes.settle(node.input[0])
        wanted = "then_branch" if condition.all() else "else_branch"
        return next((attribute.g for attribute in node.attribute if attribute.name == wanted), None)

    def _visit(self, node: onnx.NodeProto, needed: set[str]) -> None:
        if late := [name for name in node.input if name and name not in self.values]:
            raise SpecError(f"{node.op_type} {node.name!r} reads {late[0]!r}, which nothing before it gives")
        inputs = {name: self.values[name] for name in node.input if name}
        known = {name: value for name, value in inputs.items() if not isinstance(value, Lost)}
        self.writer.place = _layer_name(node)
        if self.writer.batch and self._folded_for_one_sample(node, known):
            return
        folds = _folds(node, inputs) and not self._repeats_for_batch(node)
        faults = [] if folds else list(self._faults(node))
        results: Sequence[Value | Lost] = []
        if not faults and len(known) == len(inputs):
            try:
                results = self._fold(node, known) if folds else self._convert(node, known)
                unmade = [
                    str(n) for n, name in enumerate(node.output) if name in needed and n >= len(results)
                ]
                faults = [f"its output {number} is not supported" for number in unmade]
            except TooLarge:
                raise
            except SpecError as error:
                faults = [str(error)]
            except _INVALID as error:
                faults = [f"it is not valid: {str(error).splitlines()[0]}"]
        if faults and not folds and is_defined(node, self.folding.opset):
            if len(known) < len(inputs):  # the definition cannot be tried, and may well do
                faults = [fault for fault in faults if fault != UNSUPPORTED]
            elif (defined := self._by_definition(node, known, needed)) is not None:
                self.values.update(defined)
                return
        if faults and self.writer.batch:
            raise NeedsFixedBatch
        for fault in faults:
            op = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
            self._refusals[op, fault].append(node.name or node.output[0])
        if faults or not results:
            results = [Lost.CONSTANT] * len(node.output) if folds else self._stand_ins(node, inputs)
        self.values.update(zip(node.output, results, strict=False))

    def _by_definition(
        self, node: onnx.NodeProto, inputs: dict[str, Value], needed: set[str]
    ) -> dict[str, Value | Lost] | None:
        """The results that are needed, if convgen takes the ops by which ONNX defines this one."""
        try:
            inputs = {name: self.operand(name) for name in inputs}
            checker.check_node(node, self._context)
            types = [self._type(inputs[name]) if name else onnx.TypeProto() for name in node.input]
            body, opset = definition(node, self.folding.opset, types)
            inner = OnnxImporter(self.writer, Folding(opset), None)
            inner.folding.allowance = self.folding.allowance
            inner.values = {
                own.name: inputs[name] for own, name in zip(body.input, node.input, strict=False) if name
            }
            names = {
                name: own.name for own, name in zip(body.output, node.output, strict=False) if name in needed
            }
            results = inner.run(body, list(names.values()))
            self.folding.allowance = inner.folding.allowance
            return dict(zip(names, results, strict=True))
        except TooLarge:
            raise
        except (SpecError, *_INVALID):
            return None

    def _type(self, value: Value) -> onnx.TypeProto:
        """A size that a call decides is left open."""
        sizes = [size if isinstance(size, int) else None for size in value.shape]
        dtype = self.writer.type_of(value).numpy if isinstance(value, Tensor) else value.dtype
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), sizes)

    def _folded_for_one_sample(self, node: onnx.NodeProto, inputs: dict[str, Value]) -> bool:
        with suppress(*_INVALID):
            if node.domain in STANDARD_DOMAINS and (samples := self._repeated.fold(node, inputs)):
                for name, sample in zip(node.output, samples, strict=True):
                    self.values[name] = self.writer.repeated(sample, (BatchAxis(), *sample.shape[1:]))
                return True
        return False

    def _repeats_for_batch(self, node: onnx.NodeProto) -> bool:
        """Then it gives no constant, but a layer that has one for every sample."""
        shapes = node.input[-1:] if node.op_type in ("Expand", "Tile") else ()
        return any(name in self._sizes.symbols for name in shapes)

    def _faults(self, node: onnx.NodeProto) -> Iterator[str]:
        """Those that can be seen without its inputs."""
        if node.domain not in STANDARD_DOMAINS or node.op_type not in CONVERTERS:
            yield WHOLE_SUMS if node.op_type in ("ConvInteger", "MatMulInteger") else UNSUPPORTED
            return
        heeded = CONVERTERS[node.op_type].attributes
        for attribute in node.attribute:
            if attribute.name not in heeded:
                yield f"the attribute {attribute.name!r:.80} is not supported"
            elif (choices := heeded[attribute.name]) and (value := _plain(attribute)) not in choices:
                yield f"{attribute.name} = {value!r:.80} is not supported"

    def _fold(self, node: onnx.NodeProto, inputs: dict[str, Value]) -> Sequence[Value]:
        if node.op_type == "Constant":
            self.bind(node.output[0], array := self.folding.constant(node))
            return [array]
        if node.op_type in ("Shape", "Size") and self.writer.pads(inputs[node.input[0]]):
            raise SpecError(UNKNOWN_LENGTH)
        arrays = {name: self._as_array(value) for name, value in inputs.items()}
        if node.op_type in CONVERSIONS:
            check_constants(self.writer, node, arrays)
        # Of an Identity, the very array, since exporters share weights this way.
        results = list(arrays.values()) if node.op_type == "Identity" else self.folding.fold(node, arrays)
        if node.op_type == "DequantizeLinear":
            remember_codes(self.writer, node, arrays, results[0])
        if node.op_type in ("Cast", "CastLike") and self.writer.type_of(results[0]) in FLOATS:
            self.writer.codes.remember_cast(arrays[node.input[0]], results[0])
        if node.op_type in ("Shape", "Size"):
            self._sizes.measure(node, inputs[node.input[0]].shape)
        else:
            try:
                self._sizes.follow(node, arrays, results)
            except NoSize:  # then layers work it out at each call, if they can
                if not any(self._faults(node)):
                    return self._convert(node, inputs)
                self._sizes.settle(*node.input)
        return results

    def _as_array(self, value: Value) -> Array:
        """Of a tensor, a folded op reads the shape or the type. A broadcast zero has both, in no memory."""
        if not isinstance(value, Tensor):
            return value
        shape = tuple(map(self.writer.symbols.typical, value.shape))
        return np.broadcast_to(self.writer.type_of(value).store(0), shape)

    def _convert(self, node: onnx.NodeProto, inputs: dict[str, Value]) -> Sequence[Value]:
        # Later opsets only add to a conversion, and other ops are spelt with those additions.
        is_newest = node.op_type in CONVERSIONS
        schema = onnx.defs.get_schema(
            node.op_type, onnx.defs.onnx_opset_version() if is_newest else self.folding.opset
        )
        if not (is_newest or schema.deprecated):  # the checker would refuse it for that alone
            checker.check_node(node, self._context)
        defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
        attributes = {attribute.name: _plain(attribute) for attribute in (*defaults, *node.attribute)}
        converter = CONVERTERS[node.op_type]
        operands = [inputs.get(name) for name in node.input]
        self.writer.dtype = result_type(self.writer, schema, operands)
        if self.writer.dtype is DType.FLOAT64:  # which can tell an attribute from its shortest text
            attributes |= {k: float(np.float32(v)) for k, v in attributes.items() if isinstance(v, float)}
        for position, name in enumerate(node.input):
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            if position in converter.symbolic and name in self._sizes.symbols:
                operands[position] = self._sizes.symbols[name]
            elif name and (formal.type_str == schema.inputs[0].type_str or node.op_type in ("Pow", "Where")):
                operands[position] = self.operand(name)
            else:
                self._sizes.settle(name)
        seen = Node(self.writer, schema, operands, attributes, len(node.output), self.exported_batch)
        results = converter.convert(seen)
        return [results] if isinstance(results, Tensor | np.ndarray) else results

    def _stand_ins(self, node: onnx.NodeProto, inputs: dict[str, Value | Lost]) -> list[Value | Lost]:
        known = {name: value for name, value in inputs.items() if not isinstance(value, Lost)}
        # A stand-in is of floats, for which the nodes that expect eight bits would be blamed.
        is_coded = node.op_type == "QuantizeLinear" or any(
            self.writer.type_of(value) in EIGHT_BITS for value in known.values()
        )
        if len(known) == len(inputs) and node.domain in STANDARD_DOMAINS and not is_coded:
            with suppress(SpecError, *_INVALID):
                self.writer.dtype = DType.FLOAT32
                shapes = self.folding.shapes(node, known)
                return [Lost.TENSOR if shape is None else self.writer.stand_in(shape) for shape in shapes]
        return [Lost.TENSOR] * len(node.output)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A branch can read what lies outside it."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _folds(node: onnx.NodeProto, inputs: dict[str, Value | Lost]) -> bool:
    if node.domain not in STANDARD_DOMAINS:
        return False
    if node.op_type in ("Constant", "Shape", "Size"):
        return True
    read = node.input[:1] if node.op_type == "CastLike" else inputs
    values = [inputs.get(name) for name in read]
    return node.op_type in FOLDABLE and all(isinstance(v, np.ndarray) or v is Lost.CONSTANT for v in values)


def _layer_name(node: onnx.NodeProto) -> str:
    """PyTorch calls a node /block/relu/Relu or node_relu."""
    name: str = node.name or node.output[0]
    return (
        name.strip("/").replace("/", ".") if name.startswith("/") else name.removeprefix("node_")
    ) or "layer"


def _plain(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == onnx.AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == onnx.AttributeProto.FLOAT:
        return float(str(np.float32(attribute.f)))  # 1e-05 as it was written, not 9.99999974e-06
    return None if attribute.ref_attr_name else helper.get_attribute_value(attribute)
