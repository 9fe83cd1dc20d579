"""A compiled net: what `convgen.compile` and a generated folder's `load` return."""

import copy
import os
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from convgen import oracle
from convgen.base.files import path_of
from convgen.check import Report, examine
from convgen.check.report import Progress
from convgen.checkpoint import (
    Checkpoint,
    WeightOverflow,
    join_buffers,
    load_checkpoint,
    pack_buffers,
    pack_weights,
)
from convgen.compiler.lowering.lower import Compilation
from convgen.errors import SpecError
from convgen.explain.report import explain
from convgen.frontends.model import Outdated
from convgen.ir.dtypes import Array
from convgen.ir.graph import Graph
from convgen.ir.named_sizes import Values
from convgen.ir.shapes import Shape
from convgen.net.arguments import (
    bind,
    check_names,
    check_progress,
    on_host,
    outs_by_name,
    shapes_of,
    weight_on_host,
    whole_number,
    writable_outs,
)
from convgen.net.building import Provenance, build_folder
from convgen.net.kernels import Kernel, kernels_of
from convgen.net.loading import Live, Loader
from convgen.net.pickling import PicklesAlways, picklable
from convgen.net.twins import Specialiser, Twins
from convgen.program.records import Strided
from convgen.program.target import target_named
from convgen.runtime.executor import Executor, Observer, PackedWeights
from convgen.runtime.extents import Extents
from convgen.runtime.gpu.calls import Calls
from convgen.runtime.gpu.executor import GpuExecutor
from convgen.runtime.gpu.libraries import library_of
from convgen.runtime.gpu.live import Prepared
from convgen.runtime.host_arrays import cells_of, in_library_of
from convgen.runtime.selection import EMULATOR, compile_for, gpu_named
from convgen.runtime.sharing import shared


class Net(PicklesAlways):
    def __init__(
        self,
        compilation: Compilation,
        device: str,
        checkpoint: Checkpoint | None,
        packed: Array | None = None,
        specialiser: Specialiser["Net"] | None = None,
        provenance: Provenance | None = None,
        follow: Callable[[], Mapping[str, Any]] | None = None,
    ) -> None:
        """`packed` stands in for a checkpoint, as in a generated folder that holds its weights.

        `follow` gives the weights for each call. The checkpoint then only shows that they fit their types.
        """
        self.compilation, self.provenance = compilation, provenance or Provenance()
        self.spec, self.program, self.source = compilation.spec, compilation.program, compilation.source
        self.name, self.device = self.program.name, device
        if checkpoint is None and not self.spec.graph.stored_weights:
            checkpoint = {}
        self._checkpoint = checkpoint
        self._packed = packed
        self._weights: PackedWeights | None = packed
        if checkpoint is not None:
            self._weights = {name: shared(data) for name, data in pack_buffers(self.program, checkpoint)}
        self._follow = follow
        if follow and checkpoint:
            self._checkpoint = self._weights = None
        self.binary = compile_for(device, self.program, self.source)
        self._specialiser = specialiser
        self._start_afresh()
        if device != EMULATOR and self._weights is not None:
            self._executor(device)  # now, so that a first call inside a capture has nothing to load

    def __call__(self, /, *arrays: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        return self.run(bind(self.program, arrays, named), out=out, stream=stream)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Any = None,
        stream: Any = None,
        progress: Progress | None = None,
        weights: Mapping[str, Any] | None = None,
    ) -> Any:
        """A call with its inputs in a mapping. `progress` hears of each group as it ends.

        A kernel packs `weights` for this call alone. Nothing can then refuse one that overflows its type.
        """
        if type(inputs) is not dict and not isinstance(inputs, Mapping):  # the first test is the quick one
            raise SpecError(f"run takes a mapping from names to arrays, not {type(inputs).__name__}")
        if self.device != EMULATOR and (library := library_of(next(iter(inputs.values()), None))):
            weights_for = partial(self._weights_for, weights) if weights or self._follow else None
            results = self._calls.run(
                library, inputs, outs_by_name(self.program, out), stream, self._on_gpu, weights_for
            )
            return self._returned(results)
        check_progress(progress)
        arrays = on_host(self.program, inputs)
        net = self._for_shapes(shapes := shapes_of(arrays))
        given = self._weights_for(weights, shapes)
        if net._follow and net._folds and not weights:
            net._present()
        live = {key: cells_of(weight_on_host(net.spec.graph, key, weight)) for key, weight in given.items()}
        executor = net._executor(net.device, tuple((key, tensor) for key, (_, tensor) in live.items()))
        wanted = executor.extents.require(shapes).shapes[len(shapes) :]
        outs = outs_by_name(self.program, out)
        if not self.spec.named_outputs:  # a twin's last layer may have another name
            outs = dict(zip(net.program.outputs, outs.values(), strict=False))
        targets = writable_outs(net.program, outs, wanted)
        observe: Observer | None = progress and (lambda group, _: progress(group))
        results = executor.run_host(arrays, observe, [cells for cells, _ in live.values()])
        for name, target in targets.items():
            np.copyto(target, results[name])
        example = next(iter(inputs.values()))
        return self._returned({name: in_library_of(example, y) for name, y in results.items()} | outs)

    def prepare(self, shapes: Mapping[str, Shape], weights: Mapping[str, Strided], ordinal: int) -> Prepared:
        """All of a call on a GPU but its addresses, so that it can be made with next to no work."""
        return Prepared(*self._on_gpu(dict(shapes), ordinal, weights), self._calls.captured)

    def reference(self, /, *arrays: Any, **named: Any) -> Any:
        """The float64 oracle's result, from the inputs as their types hold them."""
        if self._checkpoint is None and not self._follow:
            raise SpecError(f"the oracle for {self.name} needs weights; pass weights= as a mapping or a file")
        inputs = on_host(self.program, bind(self.program, arrays, named))
        net = self._for_shapes(shapes := shapes_of(inputs))
        graph = net._graph_at(net.program.sizes_in(shapes))
        stored = {name: graph[name].dtype.store(array) for name, array in inputs.items()}
        return self._returned(oracle.evaluate(graph, stored, net._present() or {}))

    def check(
        self, *arrays: Any, batch: int | None = None, progress: Progress | None = None, **named: Any
    ) -> Report:
        """Each fused group against the oracle, in the net and alone. What was not given is seeded."""
        if batch is not None and (arrays or named or not isinstance(batch, Integral) or batch < 1):
            raise SpecError("batch= is the size of the seeded inputs: give a whole number from 1, or inputs")
        check_progress(progress)
        batch = batch and int(batch)
        net, inputs = self, None
        if arrays or named:
            inputs = on_host(self.program, bind(self.program, arrays, named))
            net = self._for_shapes(shapes_of(inputs))
        elif batch:
            regions = self.program.typical.inputs.items()
            net = self._for_shapes({name: (batch, *region.shape[1:]) for name, region in regions})
        weights = net._packed if (checkpoint := net._present()) is None else checkpoint
        load = partial(net._loader.load, net.device, net.binary)
        return examine(net._graph_at, net.program, load, weights, inputs, batch, progress or (lambda _: None))

    def explain(self) -> dict[str, Any]:
        """Each layer's shape, cost and receptive field, and each kernel with its reason."""
        return explain(self.compilation, self.binary, self.provenance.tuning).as_dict()

    def build(self, folder: str | os.PathLike[str], name: str | None = None, *, force: bool = False) -> Path:
        """Write this net's kernels and weights to `folder`/NAME/, for C and Python, and return that path.

        It stops before it would lose a file that was edited, or that it did not write; `force` goes ahead.
        """
        weights = self.kept()._weights
        packed = join_buffers(self.program, weights.items()) if isinstance(weights, Mapping) else weights
        return build_folder(self.compilation, self.provenance, packed, path_of("folder", folder), name, force)

    def kept(self) -> "Net":
        """A net that keeps the weights which this one has now."""
        if not self._follow:
            return self
        return Net(self.compilation, self.device, self._present(), None, self._specialiser, self.provenance)

    @property
    def kernels(self) -> list[Kernel]:
        where = target_named(self.program.arch) if self.device == EMULATOR else gpu_named(self.device)
        return kernels_of(self.program, self.binary, where.sm_count)

    def workspace_bytes(self, /, batch: int | None = None, **sizes: int) -> int:
        """The device memory that a call needs beside its inputs, outputs and weights, or their source.

        A named size that is left out is the typical one.
        """
        program, typical = self.program, self.program.sizes.typical
        if unknown := sizes.keys() - typical.keys():
            raise SpecError(f"{self.name} has no size {min(unknown)!r}; its named sizes are {list(typical)}")
        batch = program.batch if batch is None else whole_number("batch", batch)
        given = {name: whole_number(name, value) for name, value in sizes.items()}
        packed = program.weights_bytes if self._follow else 0
        return program.at(typical | given).workspace_bytes(batch) + packed

    def __repr__(self) -> str:
        graph, count = self.spec.graph, sum(1 for _ in self.program.launches)
        return f"<Net {self.name}: {graph.dtype}, {count} kernels for {self.program.arch}, on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        """What lives on a device stays behind. The copy loads itself again when it is first called."""
        local = ("_loader", "_calls", "_twins")
        state = {name: value for name, value in vars(self).items() if name not in local}
        return state | {"_specialiser": picklable(self._specialiser)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Net":
        """Nothing can change a net, so it is its own copy. One that follows a source takes a copy of that."""
        if not self._follow:
            return self
        memo[id(self)] = twin = Net.__new__(Net)
        vars(twin).update(vars(self))
        twin._follow, twin._specialiser = copy.deepcopy((self._follow, self._specialiser), memo)
        twin._start_afresh()
        return twin

    def __copy__(self) -> "Net":
        return self

    def _start_afresh(self) -> None:
        self._loader = Loader(self.compilation)
        self._calls = Calls()
        # Warm calls on a GPU bypass the twins, so they would hold a dropped one and hide a busy one.
        self._twins = Twins(self.compilation, self._specialiser, on_change=self._calls.forget)

    def _weights_for(self, given: Mapping[str, Any] | None, shapes: dict[str, Shape]) -> Mapping[str, Any]:
        """Those that come with a call. A twin has read the source by itself, and may name them otherwise."""
        if given or not self._follow:
            return given or {}
        check_names(self.program, shapes)
        follow = self._for_shapes({name: shapes[name] for name in self.program.inputs})._follow
        return follow() if follow else {}

    def _present(self) -> Checkpoint | None:
        """Raises `Outdated` if the source has changed so much that a fold overflows."""
        if not (weights := self._follow and self._follow()):
            return self._checkpoint
        checkpoint = load_checkpoint(weights, self.spec.graph.stored_weights)
        try:
            if self._folds:
                pack_weights(self.program, checkpoint)
        except WeightOverflow:
            raise Outdated from None
        return checkpoint

    @property
    def _folds(self) -> bool:
        return any(group.rewrites_weights for group in self.program.groups)

    def _executor(self, device: str, live: Live = ()) -> Executor:
        return self._loader.executor(device, self.binary, self._weights, live)

    def _on_gpu(
        self, shapes: dict[str, Shape], ordinal: int, weights: Mapping[str, Strided]
    ) -> tuple[GpuExecutor, Extents]:
        device, live = f"cuda:{ordinal}", tuple(weights.items())
        executor = self._loader.loaded.get((device, live))
        extents = executor.extents.find(shapes) if executor else None
        if not (extents and (self.program.fixed_batch or extents.sizes[0] in self.program.batches)):
            check_names(self.program, shapes)
            net = self._for_shapes({name: shapes[name] for name in self.program.inputs})
            executor = net._executor(device, live)
            extents = executor.extents.require(shapes)
        assert isinstance(executor, GpuExecutor)
        return executor, extents

    def _for_shapes(self, shapes: dict[str, Shape]) -> "Net":
        return self._twins.for_shapes(shapes) or self

    def _graph_at(self, values: Values) -> Graph:
        return self.spec.at(values).graph

    def _returned(self, results: dict[str, Any]) -> Any:
        return results if self.spec.named_outputs else next(iter(results.values()))
