"""A spec's tables to a graph."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import Any

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.spec.activations import ACTIVATIONS, activation_of
from convgen.frontends.spec.arithmetic import add_elementwise
from convgen.frontends.spec.header import Header, Image, input_types
from convgen.frontends.spec.layer import NOT_IN_FLOAT64, Draft, Layer, Scope
from convgen.frontends.spec.registry import LAYERS
from convgen.frontends.spec.sizes import batches_of, named_sizes_of, rules_of, within_limits
from convgen.frontends.spec.tables import BadKey, lower_keys, parse, suggestion
from convgen.frontends.spec.widening import widened
from convgen.ir.detection import Nms, YoloDecode
from convgen.ir.dtypes import DType
from convgen.ir.expr import Expr, X
from convgen.ir.graph import Graph, Node
from convgen.ir.named_sizes import NO_NAMES, NamedSizes, Values
from convgen.ir.op import Elementwise, Input
from convgen.ir.shapes import Shape, extent

_ACTIVATION_LAYER_KEYS = ("name", "from", "dtype", "activation")


@dataclass(frozen=True)
class Spec:
    tables: dict[str, Any]  # as written, with the overrides applied
    graph: Graph
    image: Image
    named_outputs: bool  # a call then returns a dict

    def at(self, values: Values) -> "Spec":
        """Built afresh with a number for each named size, so that it owes nothing to symbols."""
        return build_spec(self.tables, at=values) if self.graph.sizes else self


def build_spec(tables: Mapping[str, Any], origin: str = "spec", at: Values | None = None) -> Spec:
    with located(origin):
        header = parse(Header, tables)
        sizes = named_sizes_of(header.sizes, _input_shapes(header).values())
        values = at or sizes.typical  # numbers come first, for their plain errors
        graph = _graph(header, values)
        # Only its readers show that a layer must be wide, and they are built on its type.
        wide, narrow = widened(graph, _typed_layers(header)), {node.name: node.dtype for node in graph}
        if wide or (sizes and not at):
            graph = _graph(header, at or sizes, wide, narrow if wide else {})
        return Spec(dict(tables), graph, header.image, header.outputs is not None)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where an error arose."""
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{place}: {error}") from None


def _graph(
    header: Header,
    sizes: NamedSizes | Values,
    wide: Collection[str] = (),
    narrow: Mapping[str, DType] | None = None,
) -> Graph:
    if not 1 <= len(header.layers) <= limits.LAYERS:
        raise BadKey("layers", f"there are {len(header.layers):,}; give from 1 to {limits.LAYERS:,}")
    tables = [lower_keys(table) for table in header.layers]
    # In TOML, a key at the end of the file belongs to the last table.
    if strays := [key for key in tables[-1] if key in Header.model_fields and key not in Layer.model_fields]:
        raise BadKey(strays[0], "it belongs to the whole net; move it above the first [[layers]]")
    named = sizes if isinstance(sizes, NamedSizes) else NO_NAMES
    extents = {each.name: extent(each.size) for each in named} if isinstance(sizes, NamedSizes) else sizes
    shapes = {
        name: tuple(extents[size] if isinstance(size, str) else size for size in shape)
        for name, shape in _input_shapes(header).items()
    }
    names = list(map(name_of, tables, count()))
    batch, batches = next(iter(shapes.values()))[0], batches_of(header.sizes)
    if batch not in batches:
        raise BadKey("sizes.batch", f"the layers hold for {batches.of('batch')}, not for {batch}")
    draft = Draft(DType(header.dtype), batch, header.fixed_batch, set(names), {}, {}, wide, narrow or {})
    draft.sizes.update(extents)
    # In plain numbers these may be a call's sizes, at which the spec's own batch is too large.
    tried = batch if header.fixed_batch or named or not extents else 1
    draft.rules.extend(rules_of(header.require, extents, tried, header.fixed_batch))

    types = input_types(header.input_dtype, shapes)
    for name, shape in shapes.items():
        with located(f"input {name!r}"):
            last = Scope(draft, name, name, (), types.get(name, draft.dtype)).add(Input(shape))
    previous = last if len(shapes) == 1 else None
    for name, table in zip(names, tables, strict=True):
        with located(f"layer {name!r}"):
            previous = last = add_layer(draft, name, table, previous)
            if len(draft.nodes) > 3 * limits.LAYERS:
                raise SpecError(f"the net passes the limit of {limits.LAYERS:,} layers")

    if (parameters := sum(map(prod, draft.weight_shapes.values()))) > limits.PARAMETERS:
        raise BadKey("layers", f"they have {parameters:,} parameters; the limit is {limits.PARAMETERS:,}")

    outputs = (last.name,) if header.outputs is None else header.outputs
    if not outputs or len(set(outputs)) < len(outputs):
        raise BadKey("outputs", "name at least one layer, and each only once")
    results = {name: draft.node("outputs", name).name for name in outputs}
    unfolded = frozenset(draft.node("unfolded", name).name for name in header.unfolded)
    return Graph(
        header.name,
        draft.dtype,
        header.layout,
        header.fixed_batch,
        draft.nodes,
        results,
        unfolded,
        within_limits(batches, draft.rules),
        named.with_rules(draft.rules) if named else NO_NAMES,
    )


def name_of(table: Mapping[str, Any], position: int) -> str:
    return str(position if table.get("name") is None else table["name"])


def _typed_layers(header: Header) -> set[str]:
    tables = enumerate(map(lower_keys, header.layers))
    return {name_of(t, place) for place, t in tables if t.get("dtype") or str(t["op"]).lower() == "cast"}


def _input_shapes(header: Header) -> dict[str, Shape]:
    if header.input is not None and header.inputs is not None:
        raise BadKey("inputs", "'input' is given too; keep one of them")
    shapes = header.inputs if header.input is None else {"input": header.input}
    if not shapes:
        raise BadKey("input", "missing; add it, as in input = [1, 3, 224, 224]")
    if len({shape[0] for shape in shapes.values()}) > 1 and not header.fixed_batch:
        raise BadKey("inputs", "their batches differ; make them equal, or set fixed_batch = true")
    return shapes


def add_layer(draft: Draft, name: str, table: dict[str, Any], previous: Node | None) -> Node:
    layer, activation = _parse_layer(table)
    sources = _sources(draft, layer, previous and draft.nodes[previous.name])
    # Where the layer's type is that of its operands too, only its activation is made wide.
    is_wide, shares_type = name in draft.wide, layer.keeps_type or layer.casts_inputs
    dtype = DType.FLOAT32 if is_wide and not shares_type else _result_type(draft, layer, sources)
    scope = Scope(draft, name, layer.weights or name, sources, dtype)
    if dtype is DType.INT64:
        _refuse_rounded_numbers(table)
    if layer.casts_inputs:
        others = {
            s.name: s for s in layer.operands(sources) if layer.dtype is not None or s.name not in draft.boxes
        }
        casts = {name: scope.cast(source) for name, source in others.items()}
        scope = replace(scope, inputs=tuple(casts.get(source.name, source) for source in sources))
    if layer.op in ACTIVATIONS and (scope.dtype.is_integer or scope.meets_doubles):
        return add_elementwise(scope, activation, {X: scope.input})
    node = layer.build(scope)
    if isinstance(node.op, YoloDecode | Nms) or (
        layer.dtype is None and _follows_boxes(draft, layer, sources)
    ):
        draft.boxes.add(node.name)
    if not activation:
        return node
    if node.dtype.is_integer:
        raise BadKey("activation", "this layer gives integers; make the activation a layer of its own")
    # A layer that moves a widened value gives the type that it had before, once it has an activation.
    result = DType.FLOAT32 if is_wide else draft.narrow.get(name, node.dtype)
    # A cast stays a node of its own, so that the passes see where the spec asks for a rounding.
    if node.op.takes_epilogue and result is node.dtype and layer.op != "cast" and result is not DType.FLOAT64:
        draft.nodes[name] = replace(node, epilogue=node.epilogue.then(activation))
        return draft.nodes[name]
    inner_name = scope.helper_name(node.op.kind)
    if name in draft.unbatched:
        draft.unbatched.add(inner_name)
    draft.nodes[inner_name] = inner = replace(draft.nodes.pop(name), name=inner_name, layers=(inner_name,))
    if node.dtype is DType.FLOAT64:
        return add_elementwise(scope, activation, {X: inner})
    return replace(scope, dtype=result).add(Elementwise(node.shape), inner, epilogue=activation)


def _parse_layer(table: dict[str, Any]) -> tuple[Layer, Expr]:
    if "op" not in table:
        raise BadKey("op", 'missing; add it, as in op = "conv"')
    op = str(table["op"]).lower()
    own: Expr = X
    if op in ACTIVATIONS:
        keys = {key: value for key, value in table.items() if key in ACTIVATIONS[op].model_fields}
        common = {key: value for key, value in table.items() if key not in keys}
        if unknown := [key for key in common if key not in _ACTIVATION_LAYER_KEYS]:
            known = [*ACTIVATIONS[op].model_fields, *_ACTIVATION_LAYER_KEYS]
            raise BadKey(unknown[0], f"unknown; {suggestion(unknown[0], known)}")
        own = activation_of(keys)
        op, table = "identity", {**common, "op": op}
    if op not in LAYERS:
        raise BadKey("op", f"{op!r:.80} is unknown; {suggestion(op, [*LAYERS, *ACTIVATIONS])}")
    layer = parse(LAYERS[op], table)
    return layer, own if layer.activation is None else own.then(activation_of(layer.activation))


def _refuse_rounded_numbers(table: Mapping[str, Any]) -> None:
    """These keys are read as float64. The ends of int64 come back from that, since they saturate."""
    for key in ("value", "min", "max"):
        number = table.get(key)
        if isinstance(number, int) and abs(number) < DType.INT64.limits[1] and float(number) != number:
            raise BadKey(key, f"{number} would be rounded, as it is past 2**53")


def _sources(draft: Draft, layer: Layer, previous: Node | None) -> tuple[Node, ...]:
    if layer.sources is not None:
        sources = tuple(draft.node("from", name) for name in layer.sources)
    elif 0 in layer.arity:
        sources = ()
    elif previous is None:
        raise BadKey("from", "missing; with several inputs, the first layer says which it reads")
    else:
        sources = (previous,)
    if len(sources) not in layer.arity:
        least, most = layer.arity[0], layer.arity[-1]
        wanted = least if least == most else f"{least} to {most}"
        raise BadKey("from", f"{layer.op} reads {wanted} layers, not {len(sources)}; list them in 'from'")
    return sources


def _result_type(draft: Draft, layer: Layer, sources: tuple[Node, ...]) -> DType:
    if layer.dtype is not None:
        if layer.dtype is DType.FLOAT64 and layer.dtype not in layer.result_types:
            raise SpecError(NOT_IN_FLOAT64)
        if layer.dtype not in layer.result_types:
            choices = ", ".join(layer.result_types)
            raise BadKey("dtype", f"this {layer.op} cannot give {layer.dtype}; use {choices}, or add a cast")
        return layer.dtype
    if not layer.keeps_type:
        return DType.FLOAT32 if _follows_boxes(draft, layer, sources) else draft.dtype
    types = [source.dtype for source in layer.leading(sources)]
    if common := next((each for each in types if all(map(each.holds, types))), None):
        return common if common in layer.result_types else draft.dtype
    raise BadKey(
        "dtype", f"missing; the inputs are {' and '.join(dict.fromkeys(types))}, so name the result's"
    )


def _follows_boxes(draft: Draft, layer: Layer, sources: tuple[Node, ...]) -> bool:
    """Corners need more than 16 bits, so what follows from boxes stays float32."""
    return any(source.name in draft.boxes for source in layer.leading(sources))
