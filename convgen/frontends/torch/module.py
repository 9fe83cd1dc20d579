"""A whole module to a spec."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from convgen.checkpoint import WeightSource, read_tensors
from convgen.errors import SpecError
from convgen.frontends.importing.attempts import bounded, warn_of_bounds, with_fixed_batch, with_free_batch
from convgen.frontends.importing.finish import Written, finish
from convgen.frontends.importing.inputs import Inputs, given_shapes
from convgen.frontends.importing.symbols import Symbols
from convgen.frontends.importing.writer import SpecWriter
from convgen.frontends.model import InputShapes, Model, Sizes
from convgen.frontends.spec.build import located
from convgen.frontends.spec.header import identifier_from, input_types
from convgen.frontends.torch.autocast import Autocast, present_autocast, under
from convgen.frontends.torch.deciding import known_to_trace, lacked_a_value, lone_numbers
from convgen.frontends.torch.eager import TRACING
from convgen.frontends.torch.following import Feed, Following, Live
from convgen.frontends.torch.importer import DTYPES, AtenImporter, type_of
from convgen.frontends.torch.sizes import TracedSizes
from convgen.frontends.torch.state import Place, Snapshot, is_dense, look_at, weight_at, weights_of
from convgen.frontends.torch.trace import Trace, trace
from convgen.ir.dtypes import DType
from convgen.ir.size import BATCH
from convgen.runtime.host_arrays import in_library_of


def read_module(
    module: Any,
    input: InputShapes | None,
    weights: WeightSource | None = None,
    input_dtype: object = None,
    sizes: Sizes | None = None,
    follows: bool = False,
) -> Model:
    """Several inputs go under the names of `forward`'s parameters. `weights` replace the module's own."""
    origin = type(module).__name__
    with located(origin):
        shapes = given_shapes(input, list(input) if isinstance(input, Mapping) else ["input"])
        if not shapes:
            raise SpecError("a module does not know its input's shape; give it, as in input=(1, 3, 224, 224)")
        types, inputs = input_types(input_dtype, shapes), Inputs.of(shapes, sizes)
        with TRACING:
            snapshot = Snapshot(module, _replacements(module, weights))
        written, feed = _written(snapshot, types, inputs, follows)
    warn_of_bounds(written, origin)
    autocast = present_autocast()
    resized = _Resized(snapshot, types, origin, follows, autocast, inputs, _fingerprint(written))
    reread = functools.partial(_reread, module, autocast, input_dtype, sizes)
    look = functools.partial(look_at, module) if follows else None
    return replace(
        _model(origin, bounded(written, inputs.batches), feed), resized=resized, look=look, reread=reread
    )


def _reread(
    module: Any, autocast: Autocast, input_dtype: object, sizes: Sizes | None, input: InputShapes
) -> Model:
    with under(autocast):
        return read_module(module, input, None, input_dtype, sizes, follows=True)


@dataclass(frozen=True)
class _Resized:
    """Traces the module as it was when it was first read, so that a net is one function at all sizes."""

    snapshot: Snapshot
    types: dict[str, DType]  # of the inputs that do not have the weights'
    origin: str
    follows: bool
    autocast: Autocast  # this and the rest are of the first reading
    inputs: Inputs
    fingerprint: bytes

    def __call__(self, input: InputShapes) -> Model:
        with located(self.origin), under(self.autocast):
            inputs = replace(self.inputs, shapes=given_shapes(input, list(self.inputs.shapes)))
            written, feed = _written(self.snapshot, self.types, inputs, self.follows)
            # No snapshot holds all that Python code can read, so the first reading has to come out again.
            again, _ = _written(self.snapshot, self.types, self.inputs, self.follows)
            if _fingerprint(again) != self.fingerprint:
                raise SpecError(
                    "it computes another function than when it was compiled, since something that it reads "
                    "has changed, such as a global; compile it again"
                )
        warn_of_bounds(written, self.origin)
        return _model(self.origin, written, feed)


def _model(origin: str, written: Written, feed: Feed | None) -> Model:
    tables = {"name": identifier_from(origin.lower()), **written.tables}
    return Model(
        tables, written.weights, origin, None, follow=functools.partial(_fed, feed) if feed else None
    )


def _fed(feed: Feed) -> dict[str, Any]:
    with TRACING:
        return feed(weight_at)


def _fingerprint(written: Written) -> bytes:
    digest = hashlib.sha256(repr(written.tables).encode(errors="replace"))
    for array in written.weights.values():
        digest.update(array.tobytes())
    return digest.digest()


def _replacements(module: Any, weights: WeightSource | None) -> dict[int, Any]:
    """Copies of the given weights, by the ids of the module's tensors that they stand for."""
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    own = {key: tensors[key] for key in module.state_dict(keep_vars=True) if key in tensors}
    for key, tensor in own.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise SpecError(f"{key!r} holds no values yet; load the module's weights, or call it once")
    if weights is None:
        return {}
    given, replacements = read_tensors(weights, own), {}
    for key, tensor in own.items():
        if key in given and given[key].shape == tuple(tensor.shape):
            exact = in_library_of(torch.empty(0), given[key].copy())
            replacements[id(tensor)] = rounded = exact.to(tensor.dtype)
            if (exact.isfinite() & ~rounded.isfinite()).any():
                raise SpecError(
                    f"weights: {key!r} has a value that is too large for the module's {tensor.dtype}"
                )
        elif tensor.is_floating_point():
            raise SpecError(f"weights: {key!r} is missing, or is not {tuple(tensor.shape)}")
    return replacements


def _written(
    snapshot: Snapshot, types: dict[str, DType], inputs: Inputs, follows: bool
) -> tuple[Written, Feed | None]:
    traced, following = functools.cache(functools.partial(_traced, snapshot, types, inputs)), Following()

    def write(symbols: Symbols) -> Written:
        graph, places, device = traced(bool(symbols.batch))
        live = {
            key: following.tensor(place, graph.stored[key], device)
            for key, place in places.items()
            if follows
        }
        for key in graph.built_in:
            if isinstance(live.get(key), Live):
                following.settled(live[key])
        return _write(replace(graph, stored=graph.stored | live), inputs, symbols, following)

    batch, sizes = inputs.batch, inputs.sizes
    return following.finish(with_free_batch(write, batch, sizes) or with_fixed_batch(write, batch, sizes))


def _traced(
    snapshot: Snapshot, types: dict[str, DType], inputs: Inputs, is_batch_free: bool
) -> tuple[Trace, dict[str, Place], Any]:
    """Also the places of those stored tensors that are the module's weights, and the module's device."""
    shapes = [(str(BATCH), *shape[1:]) if is_batch_free else shape for shape in inputs.shapes.values()]
    axes = [{axis: name for axis, name in enumerate(shape) if isinstance(name, str)} for shape in shapes]
    own = weights_of(snapshot.module)  # a closure reaches these, whatever the module holds meanwhile
    with snapshot.restored() as module:
        places = {_memory_of(tensor): place for place, tensor in (*own, *weights_of(module))}
        weights = (t for t in module.state_dict().values() if torch.is_tensor(t) and t.is_floating_point())
        example = min(weights, key=lambda t: t.dtype is torch.float64, default=torch.empty(0))
        if example.dtype not in DTYPES or (example.dtype is torch.float64 and not types):
            raise SpecError(f"its weights are {example.dtype}; convert it with float(), half() or bfloat16()")
        given = {name: getattr(torch, dtype.numpy.name) for name, dtype in types.items()}
        tensors = {
            name: example.new_empty(size, dtype=given.get(name)) for name, size in inputs.typical.items()
        }
        arguments, keywords = ([tensors["input"]], {}) if list(tensors) == ["input"] else ([], tensors)
        try:
            traced = trace(module, arguments, keywords, axes)
        except SpecError as error:
            if not lacked_a_value(error) or not (numbers := lone_numbers(module)):
                raise
            with known_to_trace(module, numbers):
                traced = replace(trace(module, arguments, keywords, axes), built_in=tuple(numbers))
    found = {key: places.get(_memory_of(each)) for key, each in traced.stored.items() if is_dense(each)}
    return traced, {key: place for key, place in found.items() if place}, example.device


def _memory_of(tensor: Any) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _write(traced: Trace, inputs: Inputs, symbols: Symbols, following: Following) -> Written:
    sizes = TracedSizes.of(traced, symbols)
    leaves, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten(traced.results, traced.structure))
    outputs = {
        ".".join(str(step).strip("[].'") for step in path): node for path, node in leaves if node is not None
    }
    writer = SpecWriter(symbols, [name or "output" for name in outputs], may_pad=True)
    importer, placeholders = AtenImporter(writer, sizes, following), iter(traced.placeholders)
    for (key, tensor), node in zip(traced.stored.items(), placeholders, strict=False):
        importer.bind(node, tensor, key)
    for (name, shape), node in zip(inputs.shapes.items(), placeholders, strict=True):
        importer.values[node] = writer.input(name, shape, type_of(node.meta["val"]))
    importer.run(traced.module.graph.nodes)
    if changed := [key for position, key in enumerate(traced.stored) if position in traced.changed]:
        raise SpecError(f"it changes {changed[0]!r} when it runs, and a net has no state")
    if not outputs or not all(isinstance(node, torch.fx.Node) for node in outputs.values()):
        raise SpecError("it must return tensors, and nothing else")
    values = {name: importer.values[node] for name, node in outputs.items()}
    return finish(writer, values.get("", values))
