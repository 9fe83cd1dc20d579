"""A whole module to a spec."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from convgen.checkpoint import WeightSource, read_tensors
from convgen.errors import SpecError
from convgen.frontends.model import InputShapes, Model
from convgen.frontends.spec.build import located
from convgen.frontends.spec.header import identifier_from
from convgen.frontends.torch.contents import contents_of
from convgen.frontends.torch.trace import trace
from convgen.frontends.torch.walk import DTYPES, Walk
from convgen.frontends.writing.batch import write_with_free_batch
from convgen.frontends.writing.finish import Written, finish
from convgen.frontends.writing.inputs import given_shapes, with_batch
from convgen.frontends.writing.writer import SpecWriter
from convgen.host_arrays import in_library_of
from convgen.shapes import Shape


def read_module(module: Any, input: InputShapes | None, weights: WeightSource | None = None) -> Model:
    """Several inputs go under the names of `forward`'s parameters. `weights` replace the module's own."""
    origin = type(module).__name__
    with located(origin):
        shapes = given_shapes(input, list(input) if isinstance(input, Mapping) else ["input"])
        if not shapes:
            raise SpecError("a module does not know its input's shape; give it, as in input=(1, 3, 224, 224)")
        state = _state(module, weights)
        example = next((t for t in module.state_dict().values() if t.is_floating_point()), torch.empty(0))
        if example.dtype not in DTYPES:
            raise SpecError(f"its weights are {example.dtype}; convert it with float(), half() or bfloat16()")
        # Tracing is slow, and a fixed batch is found only after a try with a free one.
        traced = functools.cache(lambda batch: _traced(module, example, with_batch(shapes, batch)))

        def write(batch: int, fixed: bool) -> Written:
            return _write(
                traced(batch), state, example.dtype, with_batch(shapes, batch), None if fixed else batch
            )

        written = write_with_free_batch(write, next(iter(shapes.values()))[0], origin)
    tables = {"name": identifier_from(origin.lower()), **written.tables}
    look = functools.partial(contents_of, module) if weights is None else None
    resized = functools.partial(read_module, module, weights=state)
    return Model(tables, written.weights, origin, None, resized, look)


def _state(module: Any, weights: WeightSource | None) -> dict[str, Any]:
    """A copy on the CPU, so that every size of one net is built from the same weights."""
    own = module.state_dict()
    for key, tensor in own.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise SpecError(f"{key!r} holds no values yet; load the module's weights, or call it once")
    if weights is None:
        return {key: tensor.to("cpu", copy=True) for key, tensor in own.items()}
    given = read_tensors(weights, own)
    for key, tensor in own.items():
        if tensor.is_floating_point() and (key not in given or given[key].shape != tuple(tensor.shape)):
            raise SpecError(f"weights: {key!r} is missing, or is not {tuple(tensor.shape)}")
    return {key: in_library_of(torch.empty(0), given[key].copy()).to(own[key].dtype) for key in given}


def _traced(module: Any, example: Any, shapes: dict[str, Shape]) -> Any:
    inputs = {name: example.new_empty(shape) for name, shape in shapes.items()}
    return (
        trace(module, list(inputs.values()), {}) if list(inputs) == ["input"] else trace(module, (), inputs)
    )


def _write(
    traced: Any, state: dict[str, Any], dtype: Any, shapes: dict[str, Shape], batch: int | None
) -> Written:
    leaves, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten(traced.results, traced.structure))
    outputs = {
        ".".join(str(step).strip("[].'") for step in path): node for path, node in leaves if node is not None
    }
    writer = SpecWriter(DTYPES[dtype], batch, outputs)
    walk, placeholders = Walk(writer), iter(traced.placeholders)
    for (key, tensor), node in zip(traced.stored.items(), placeholders, strict=False):
        walk.bind(node, state[key].to(tensor.device) if key in state else tensor, key)
    for (name, shape), node in zip(shapes.items(), placeholders, strict=True):
        walk.values[node] = writer.input(name, shape)
    walk.run(traced.module.graph.nodes)
    if changed := [key for position, key in enumerate(traced.stored) if position in traced.changed]:
        raise SpecError(f"it changes {changed[0]!r} when it runs, and a net has no state")
    if not outputs or not all(isinstance(node, torch.fx.Node) for node in outputs.values()):
        raise SpecError("it must return tensors, and nothing else")
    values = {name: walk.values[node] for name, node in outputs.items()}
    return finish(writer, values.get("", values))
