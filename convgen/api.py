"""`compile`, and `load` for a generated folder."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from convgen.base.files import path_of
from convgen.checkpoint import Checkpoint, UnstatedWeightType, WeightOverflow, WeightSource, load_checkpoint
from convgen.compiler.driver import (
    for_unseen_weights,
    lower_model,
    refuse_unscaled,
    without_overflowing_folds,
)
from convgen.compiler.lowering.lower import Compilation, pieces_of
from convgen.compiler.tuning import Tuning, read_tuning
from convgen.errors import SpecError
from convgen.export.folder import read_folder, read_packed_weights, unedited_digest
from convgen.export.manifest import read_manifest
from convgen.frontends.model import InputShapes, Model, Sizes
from convgen.frontends.overrides import with_input, with_weight_types
from convgen.frontends.source import read_source
from convgen.frontends.spec.build import build_spec
from convgen.ir.shapes import Shape
from convgen.measure.vetting import vetted
from convgen.net.building import Provenance
from convgen.net.live import LiveNet, SourceWatch
from convgen.net.net import Net
from convgen.program.target import Target, target_named
from convgen.runtime.selection import EMULATOR, default_target, gpu_named, resolve_device
from convgen.runtime.sharing import shared


def compile(
    source: object,
    weights: WeightSource | None = None,
    *,
    input: InputShapes | None = None,
    sizes: Sizes | None = None,
    dtype: object = None,
    input_dtype: object = None,
    layout: object = None,
    arch: str | None = None,
    device: str = "auto",
) -> Net:
    """Compile a .toml or .onnx path, a spec as a dict, an onnx.ModelProto or a torch.nn.Module.

    `input`, `sizes`, `dtype`, `input_dtype` and `layout` override the source's. An axis of `input` may be a
    name, whose typical value, or table of promises, is in `sizes`.
    `arch` defaults to the GPU's, or sm_80 with none.
    `device` is "auto", "cuda", "cuda:1" or "emulator".
    """
    model = read_source(
        source, input, weights, _input_type_names(input_dtype), sizes, follows=weights is None
    )
    device = resolve_device(str(device).lower())
    target = default_target(device) if arch is None else target_named(arch)
    return compile_model(model, dtype_name(dtype), _layout_name(layout), target, device)


def compile_model(model: Model, dtype: str | None, layout: str | None, target: Target, device: str) -> Net:
    def build(model: Model) -> Net:
        lower = partial(lower_model, model, dtype, target)
        compilation, distrusted = (lower(), ()) if device == EMULATOR else vetted(lower, gpu_named(device))
        graph, checkpoint = compilation.spec.graph, _checkpoint(model, compilation)
        resized = model.resized or partial(_resized_spec, replace(model, weights=checkpoint))
        recompiler = _Recompiler(resized, graph.dtype, graph.layout, target, device, distrusted)
        provenance = Provenance(model.folder, model.is_generated, read_tuning(model.folder, graph.name))
        net = Net(
            compilation,
            device,
            checkpoint,
            specialiser=recompiler,
            provenance=provenance,
            follow=model.follow,
        )
        if not model.look or not model.reread:
            return net
        afresh = replace(recompiler, read=model.reread, dtype=dtype)  # the source's own type may change
        return LiveNet(net, SourceWatch(model.look, afresh, model.look()))

    model = model.with_layout(layout)
    # Only a refusal makes it worth while to read the weights twice.
    with suppress(UnstatedWeightType):
        return _with_safe_folds(build, model, dtype, device)
    return _with_safe_folds(build, with_weight_types(model), dtype, device)


def _with_safe_folds(build: Callable[[Model], Net], model: Model, dtype: str | None, device: str) -> Net:
    if model.follow and device != EMULATOR:
        model = for_unseen_weights(model, dtype)
    return without_overflowing_folds(build, model, dtype)


def load(folder: str | os.PathLike[str], weights: WeightSource | None = None, *, device: str = "auto") -> Net:
    """Compile the .cu that lies in a generated folder. Without `weights`, the folder's own are used."""
    path = path_of("folder", folder)
    manifest, source = read_folder(path)
    spec = build_spec(manifest.spec, str(path))
    pieces = pieces_of(spec.graph, target_named(manifest.program.arch), manifest.program)
    compilation = Compilation(spec, pieces, manifest.program, source)
    tuning = _tuning_of_folder(path, manifest.program.name)
    provenance = Provenance(path.absolute(), True, tuning, unedited_digest(manifest, source))
    net = partial(Net, compilation, resolve_device(str(device).lower()), provenance=provenance)
    if weights is None:
        return net(None, read_packed_weights(path, manifest))
    try:
        return net(load_checkpoint(weights, spec.graph.stored_weights))
    except WeightOverflow as error:
        if not any(group.rewrites_weights for group in manifest.program.groups):
            raise
        remedy = "build the folder again with --weights, which leaves out the folds that overflow"
        raise SpecError(f"{error}; or {remedy}") from None


def read_model(
    source: object,
    input: InputShapes | None = None,
    weights: WeightSource | None = None,
    sizes: Sizes | None = None,
) -> Model:
    """A source as a model. A generated folder stands for the spec in its manifest."""
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        tables = with_input(read_manifest(Path(source)).spec, input, sizes)
        return Model(tables, weights, str(source), Path(source), is_generated=True)
    return read_source(source, input, weights, sizes=sizes)


def dtype_name(dtype: object) -> str | None:
    """A name from a name, or from NumPy's or PyTorch's own types."""
    return None if dtype is None else getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def _input_type_names(types: object) -> object:
    if isinstance(types, Mapping):
        return {name: dtype_name(dtype) for name, dtype in types.items()}
    return dtype_name(types)


def _layout_name(layout: object) -> str | None:
    """A name from a name, or from one of PyTorch's memory formats."""
    formats = {"contiguous_format": "channels_first", "channels_last_3d": "channels_last"}
    name = str(layout).removeprefix("torch.")
    return None if layout is None else formats.get(name, name)


def _tuning_of_folder(folder: Path, name: str) -> Tuning:
    """Its kernels are chosen already, so a damaged file does not keep it from running."""
    try:
        return read_tuning(folder, name)
    except SpecError as error:
        return Tuning(ignored=str(error))


def _checkpoint(model: Model, compilation: Compilation) -> Checkpoint | None:
    if model.weights is None:
        return None
    loaded = load_checkpoint(model.weights, compilation.spec.graph.stored_weights)
    refuse_unscaled(compilation.spec.graph, loaded)
    return {key: shared(array) for key, array in loaded.items()}


def _batches(tables: Mapping[str, Any]) -> list[int]:
    return [shape[0] for shape in (tables.get("inputs") or {"input": tables["input"]}).values()]


def _resized_spec(model: Model, shapes: InputShapes) -> Model:
    if model.tables.get("fixed_sizes"):
        raise SpecError(f"{model.origin} says fixed_sizes = true")
    if model.tables.get("fixed_batch") and _batches(with_input(model.tables, shapes)) != _batches(
        model.tables
    ):
        raise SpecError(f"{model.origin} says fixed_batch = true")
    return replace(model, tables=with_input(model.tables, shapes))


@dataclass(frozen=True)
class _Recompiler:
    """Compiles a net's model for other input shapes. A class, not a closure, so that a net pickles."""

    read: Callable[[InputShapes], Model]
    dtype: str | None
    layout: str
    target: Target
    device: str
    distrusted: Collection[str]

    def __call__(self, shapes: dict[str, Shape]) -> Net:
        """This happens inside a call, where no kernel is tried on the GPU, so earlier verdicts stand."""
        model = self.read(shapes).with_layout(self.layout)
        return _with_safe_folds(self._build, model, dtype_name(self.dtype), self.device)

    def _build(self, model: Model) -> Net:
        compilation = lower_model(model, dtype_name(self.dtype), self.target, self.distrusted)
        recompiler = replace(self, read=model.resized) if model.resized else None
        return Net(
            compilation,
            self.device,
            _checkpoint(model, compilation),
            specialiser=recompiler,
            follow=model.follow,
        )
