"""A model to its program and its CUDA text. Nothing here needs NVRTC, weights or a device."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from convgen.checkpoint import WeightOverflow
from convgen.compiler.lowering.lower import Lowered, lower
from convgen.compiler.tuning import read_tuning
from convgen.emit.text import cuda_text
from convgen.frontends.model import Model
from convgen.frontends.spec.build import Spec, build_spec, located
from convgen.ir.conv import Conv, ConvTranspose, Linear
from convgen.program.records import Program
from convgen.program.target import Target

Built = TypeVar("Built")


@dataclass(frozen=True)
class Translation:
    spec: Spec
    program: Program
    source: str


def spec_of(model: Model, dtype: str | None = None) -> Spec:
    return build_spec(model.tables if dtype is None else {**model.tables, "dtype": dtype}, model.origin)


def lower_model(
    model: Model, dtype: str | None, target: Target, distrusted: Collection[str] = ()
) -> tuple[Spec, Lowered]:
    """With the schedules of the model's tuning file, and without the families in `distrusted`."""
    spec = spec_of(model, dtype)
    tuning = read_tuning(model.folder, spec.graph.name)
    if tuning.ignored:
        warnings.warn(f"the tuning file of {model.origin} is ignored: {tuning.ignored}", stacklevel=2)
    with located(model.origin):
        return spec, lower(spec.graph, target, partial(tuning.choose, distrusted=distrusted))


def translate(
    model: Model, dtype: str | None, target: Target, distrusted: Collection[str] = ()
) -> Translation:
    spec, lowered = lower_model(model, dtype, target, distrusted)
    return Translation(spec, lowered.program, cuda_text(lowered.program, lowered.device_code))


def without_overflowing_folds(build: Callable[[Model], Built], model: Model, dtype: str | None) -> Built:
    """`build` translates a model and packs its weights. Only packing shows which folds must not be made."""
    try:
        return build(model)
    except WeightOverflow as error:
        graph = spec_of(model, dtype).graph
        products = (node for node in graph if isinstance(node.op, Conv | ConvTranspose | Linear))
        spoilt = {
            n.name for n in products if any(s.key in error.keys for w in n.op.weights() for s in w.sources())
        }
        if spoilt <= graph.unfolded:
            raise
    return build(replace(model, tables={**model.tables, "unfolded": sorted(spoilt | graph.unfolded)}))
