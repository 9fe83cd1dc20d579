"""Writing the nodes of a traced graph as layers."""

import operator
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg

from convgen.errors import SpecError
from convgen.frontends.importing.extents import BatchAxis
from convgen.frontends.importing.opaque import ValuesNeeded
from convgen.frontends.importing.refusals import MALFORMED, UNSUPPORTED, TooLarge, refuse
from convgen.frontends.importing.symbols import NeedsFixedBatch
from convgen.frontends.importing.values import Tensor
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.torch.autocast import OFF, under
from convgen.frontends.torch.call import CONVERTERS, TAKE_SIZES, TRAINING, Call
from convgen.frontends.torch.definitions import definition
from convgen.frontends.torch.following import Following, Live
from convgen.frontends.torch.repeated import folds_for_one_sample
from convgen.frontends.torch.sizes import SYMBOLIC, TracedSizes
from convgen.ir.dtypes import DType
from convgen.runtime.host_arrays import to_numpy

DTYPES = {getattr(torch, dtype): dtype for dtype in DType if dtype is not DType.TFLOAT32}
# In a node's `meta`: whether this float32 product may round its operands for tensor cores.
ROUNDS = "convgen_tfloat32"
_TRAINING_OPS = ("native_dropout", "bernoulli", "_native_batch_norm_legit_functional")
_REMEDY = (
    "Write those steps with other ops (docs/pytorch.md lists those that convgen takes), compile a submodule "
    'that lacks them, or use torch.compile(module, backend="convgen"), which leaves them to PyTorch.'
)


def op_name(node: Any) -> str:
    return str(node.target).removeprefix("aten.").removesuffix(".default")


def results_of(node: Any) -> list[Any]:
    """The stand-ins with which PyTorch traced a node: they have shapes, types and strides, and no data."""
    value = node.meta.get("val")
    return list(value) if isinstance(value, list | tuple) else [value]


def type_of(traced: Any) -> DType:
    if traced.dtype not in DTYPES:
        raise SpecError(f"{traced.dtype} is not supported, only {', '.join(DTYPES.values())}")
    return DTYPES[traced.dtype]


def is_static(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and all(type(size) is int for size in value.shape)


def constant_nodes(nodes: Iterable[Any], weights: Iterable[Any]) -> set[Any]:
    """The weights, and what follows from them alone."""
    constants = set(weights)
    for node in nodes:
        if _follows_from(node, constants):
            constants.add(node)
    return constants


def _follows_from(node: Any, constants: Container[Any]) -> bool:
    is_op = isinstance(node.target, torch._ops.OpOverload)
    repeats = is_op and torch.Tag.nondeterministic_seeded not in node.target.tags
    return (repeats or node.target is operator.getitem) and all(
        each in constants for each in node.all_input_nodes
    )


class AtenImporter:
    def __init__(
        self,
        writer: SpecWriter,
        sizes: TracedSizes | None = None,
        following: Following | None = None,
        within: tuple[Any, ...] = (),
    ) -> None:
        """`within` has the nodes whose definitions are being written, from the outermost."""
        self.writer, self._within, self._following = writer, within, following or Following()
        self._sizes = sizes or TracedSizes(writer.symbols, {})
        self.values: dict[Any, Any] = {}  # as converters see them
        self._constants: dict[Any, Any] = {}  # as PyTorch holds them
        self._repeated: set[Any] = set()  # of those, the ones that are one sample of a batch

    def bind(self, node: Any, constant: Any, key: str = "") -> None:
        """A `Live` one leaves no mark of its values on any layer."""
        self._constants[node] = constant
        self.values[node] = to_numpy(key or node.name, constant) if torch.is_tensor(constant) else constant
        if key:
            self.writer.know(key, self.values[node])

    @under(OFF)
    def run(self, nodes: Iterable[Any]) -> None:
        """Placeholders must have their values. One error names all the nodes that are refused."""
        calls = [node for node in nodes if node.op == "call_function"]
        refusals: dict[tuple[str, str], list[str]] = defaultdict(list)
        for node in calls:
            self.writer.place = (*self._within, node)[0].name
            if _follows_from(node, self._constants) and self._folded(node):
                continue
            if self.writer.symbols and isinstance(node.meta.get("val"), SYMBOLIC):
                self.values[node] = self._constants[node] = node.meta["val"]
                continue
            try:
                self.convert(node)
            except SpecError as error:
                if self.writer.batch:
                    raise
                refusals[op_name(node), str(error)].append(node.name)
                self.writer.dtype = DTYPES.get(getattr(results_of(node)[0], "dtype", None), DType.FLOAT32)
                parts = list(map(self._stand_in, results_of(node)))
                self.values[node] = parts if isinstance(node.meta.get("val"), list | tuple) else parts[0]
        refuse(refusals, _REMEDY)

    def convert(self, node: Any) -> None:
        """By its converter, or else by PyTorch's definition of it."""
        try:
            self._as_live_as_possible(node)
        except TooLarge:
            raise
        except SpecError as error:
            if str(error) == TRAINING or not (self._by_definition(node) or self._folded_at_typical(node)):
                raise

    def _as_live_as_possible(self, node: Any) -> None:
        """A converter that wants a weight's values gets a layer instead. If it refuses that, they settle."""
        with suppress(ValuesNeeded):
            return self._by_converter(node)
        live: dict[Any, Any] = {
            each: value for each in node.all_input_nodes if isinstance(value := self.values[each], Live)
        }
        with suppress(SpecError, NeedsFixedBatch):
            return self._given(node, {each: self.writer.known(value) for each, value in live.items()})
        settled = {each: self._following.settled(value) for each, value in live.items()}
        return self._given(node, {each: to_numpy(each.name, value) for each, value in settled.items()})

    def _given(self, node: Any, values: dict[Any, Any]) -> None:
        """Other ops may still read those sources as they were."""
        before = {source: self.values[source] for source in values}
        self.values |= values
        try:
            self._by_converter(node)
        finally:
            self.values |= before

    def _folded_at_typical(self, node: Any) -> bool:
        """The last resort for an op on constants and named sizes. It settles those."""
        if (
            self._within
            or not _follows_from(node, self._constants)
            or self._repeated & set(node.all_input_nodes)
        ):
            return False
        sizes = [self._constants[source] for source in node.all_input_nodes]
        if not any(map(self._sizes.is_open, sizes)):
            return False
        arguments, keywords = map_arg(
            (node.args, node.kwargs), lambda n: self._sizes.number(self._constants[n])
        )
        with torch.no_grad():
            self.bind(node, self._following.folded(node.target, arguments, keywords))
        return True

    def _by_definition(self, node: Any) -> bool:
        sources = node.all_input_nodes
        is_circular = any(outer.target is node.target for outer in self._within)
        if is_circular or any(self.values.get(source) is None for source in sources):
            return False
        if (module := definition(node, self._sizes)) is None:
            return False
        inner, graph = (
            AtenImporter(self.writer, self._sizes, self._following, (*self._within, node)),
            module.graph,
        )
        for source, own in zip(sources, graph.find_nodes(op="placeholder"), strict=True):
            inner.values[own] = self.values[source]
            if source in self._constants:
                inner._constants[own] = self._constants[source]
                inner._repeated |= {own} if source in self._repeated else set()
        try:
            for step in graph.find_nodes(op="get_attr"):
                inner.bind(step, getattr(module, step.target))
            inner.run(graph.nodes)
            end = graph.output_node().args[0]
            result = map_arg(end, inner.values.__getitem__)
            self._check(result if isinstance(result, list | tuple) else [result], results_of(node))
        except TooLarge:
            raise
        except (SpecError, RuntimeError, AttributeError):
            return False
        self.values[node] = result
        if isinstance(end, torch.fx.Node) and end in inner._constants:  # as of x.new_zeros(3)
            self._constants[node] = inner._constants[end]
            self._repeated |= {node} if end in inner._repeated else set()
        return True

    def _by_converter(self, node: Any) -> None:
        self.writer.place = (*self._within, node)[0].name
        name = op_name(node)
        if node.target is operator.getitem:
            parts, index = map_arg(node.args, lambda source: self._sizes.number(self.values.get(source)))
            if parts is None or index >= len(parts):
                raise SpecError(f"result {index} of {op_name(node.args[0])} is not supported")
            self.values[node] = parts[index]
            return
        if name not in CONVERTERS:
            raise SpecError(TRAINING if name.startswith(_TRAINING_OPS) else UNSUPPORTED)
        if any(self.values.get(source) is None for source in node.all_input_nodes):
            raise SpecError("it depends on a value that is known only when the module runs")
        expected = results_of(node)
        traced = [source.meta.get("val") for source in node.all_input_nodes]
        self.writer.dtype = DType.TFLOAT32 if node.meta.get(ROUNDS) else type_of(expected[0])
        call = Call(self.writer, name.partition(".")[0], list(map(self._sizes.extents, expected)), traced)
        try:
            result = CONVERTERS[name](call, *self._arguments(node))
        except MALFORMED as error:
            raise SpecError(f"these arguments are not supported: {error}") from None
        if type(result) is Tensor:  # a converter may hand its input back, as for a factor of 1
            result = self.writer.cast(result)
        self._check(result if isinstance(result, list | tuple) else [result], expected)
        self.values[node] = result
        if name.startswith("new_") and isinstance(result, np.ndarray) and result.size:
            # It took only a type from its tensor, so what is built on it can be folded, as Swin's mask is.
            like = expected[0]
            self._constants[node] = torch.full(
                result.shape, result.item(0), dtype=like.dtype, device=like.device
            )

    def _folded(self, node: Any) -> bool:
        """Works out an op on constants and sizes, unless its result differs from call to call."""
        sources = node.all_input_nodes
        if any(self._sizes.is_open(self._constants[source]) for source in sources) and torch.is_tensor(
            results_of(node)[0]
        ):
            return False
        reads_size = any(isinstance(self._constants[source], SYMBOLIC) for source in sources)
        has_batch = reads_size and not all(result is None or is_static(result) for result in results_of(node))
        is_repeated = has_batch or not self._repeated.isdisjoint(sources)
        if is_repeated and not folds_for_one_sample(node, self._sizes):
            return False

        def read(source: Any) -> Any:
            value = self._constants[source]
            return 1 if is_repeated and isinstance(value, SYMBOLIC) else self._sizes.number(value)

        arguments, keywords = map_arg((node.args, node.kwargs), read)
        with torch.no_grad():
            self.bind(node, self._following.folded(node.target, arguments, keywords))
        if is_repeated:
            self._repeated.add(node)
            sample = self.values[node]
            self.values[node] = self.writer.repeated(sample, (BatchAxis(), *sample.shape[1:]))
        return True

    def _arguments(self, node: Any) -> list[Any]:
        """In the order of the op's schema."""
        formals, sizes = node.target._schema.arguments, self._sizes
        given = [*node.args, *(node.kwargs.get(f.name, f.default_value) for f in formals[len(node.args) :])]

        def read(formal: Any, source: Any) -> Any:
            if isinstance(formal.type, torch.TensorType) and sizes.is_open(self.values[source]):
                return sizes.as_tensor(self.writer, self.values[source])
            return (sizes.extent if op_name(node) in TAKE_SIZES else sizes.number)(self.values[source])

        return [map_arg(each, partial(read, formal)) for each, formal in zip(given, formals, strict=True)]

    def _stand_in(self, traced: Any) -> Tensor | None:
        with suppress(SpecError):
            is_known = is_static(traced) or (self.writer.symbols and torch.is_tensor(traced))
            if is_known and -1 not in self._sizes.extents(traced):
                return self.writer.stand_in(self._sizes.extents(traced))
        return None

    def _check(self, results: Iterable[Any], expected: list[Any]) -> None:
        for result, wanted in zip(results, expected, strict=False):
            shape = self._sizes.extents(wanted)
            if -1 in shape and self.writer.pads(result):
                shape = tuple(
                    own if size == -1 else size for own, size in zip(result.shape, shape, strict=False)
                )
            if result.ndim != len(shape) or not all(map(self.writer.symbols.agree, result.shape, shape)):
                raise SpecError(f"its result would be {result.shape}, not {tuple(wanted.shape)}")
            if (given := self.writer.type_of(result)).numpy != type_of(wanted).numpy:
                raise SpecError(f"its result would be {given}, not {wanted.dtype}")
