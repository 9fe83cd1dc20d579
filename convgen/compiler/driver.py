"""A model to its program and its CUDA text. Nothing here needs NVRTC, weights or a device."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import TypeVar

from convgen.checkpoint import Checkpoint, WeightOverflow
from convgen.compiler.lowering.lower import Compilation, lower
from convgen.compiler.tuning import read_tuning
from convgen.errors import SpecError
from convgen.frontends.model import Model
from convgen.frontends.spec.build import Spec, build_spec, located
from convgen.ir.conv import Product
from convgen.ir.dtypes import EIGHT_BITS, DType
from convgen.ir.graph import Graph, Node
from convgen.program.target import Target

Built = TypeVar("Built")


def spec_of(model: Model, dtype: str | None = None) -> Spec:
    return build_spec(model.tables if dtype is None else {**model.tables, "dtype": dtype}, model.origin)


def lower_model(
    model: Model, dtype: str | None, target: Target, distrusted: Collection[str] = ()
) -> Compilation:
    """With the schedules of the model's tuning file, and without the families in `distrusted`."""
    spec = spec_of(model, dtype)
    tuning = read_tuning(model.folder, spec.graph.name)
    if tuning.ignored:
        warnings.warn(f"the tuning file of {model.origin} is ignored: {tuning.ignored}", stacklevel=2)
    with located(model.origin):
        return lower(spec, target, partial(tuning.choose, distrusted=distrusted))


def for_unseen_weights(model: Model, dtype: str | None) -> Model:
    """Without the folds in float16. Only values show whether those overflow, and a call must not wait."""
    narrow = {node.name for node in _products(spec_of(model, dtype).graph) if node.dtype is DType.FLOAT16}
    return _unfolded(model, narrow)


def without_overflowing_folds(build: Callable[[Model], Built], model: Model, dtype: str | None) -> Built:
    """`build` lowers a model and packs its weights. Only packing shows which folds must not be made."""
    try:
        return build(model)
    except WeightOverflow as error:
        graph = spec_of(model, dtype).graph
        spoilt = {
            node.name
            for node in _products(graph)
            if any(source.key in error.keys for weight in node.op.weights() for source in weight.sources())
        }
        if spoilt <= graph.unfolded:
            raise
    return build(_unfolded(model, spoilt | graph.unfolded))


def refuse_unscaled(graph: Graph, checkpoint: Checkpoint) -> None:
    """In a quantized net, a product's eight-bit weight has lost its scale. Elsewhere it is just numbers."""
    if any(weight.holds for weight in graph.stored_weights.values()):
        for weight in (node.op.weight for node in graph if isinstance(node.op, Product)):
            if weight.key and not weight.holds and (dtype := checkpoint[weight.key].dtype.name) in EIGHT_BITS:
                raise SpecError(f"weights: {weight.key!r} is {dtype}, but '{weight.key}_scale' is missing")


def _products(graph: Graph) -> list[Node]:
    return [node for node in graph if isinstance(node.op, Product)]


def _unfolded(model: Model, layers: Collection[str]) -> Model:
    return replace(model, tables={**model.tables, "unfolded": sorted(layers)}) if layers else model
