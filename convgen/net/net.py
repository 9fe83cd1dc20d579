"""A compiled net: what `convgen.compile` and a generated folder's `load` return."""

import copy
import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import combinations
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from convgen import oracle
from convgen.base.files import path_of
from convgen.check import Report, examine
from convgen.checkpoint import (
    Checkpoint,
    WeightOverflow,
    coding_fault,
    join_buffers,
    load_checkpoint,
    pack_buffers,
    pack_weights,
)
from convgen.compiler.lowering.lower import Compilation
from convgen.compiler.lowering.packing import with_packing
from convgen.emit.recipes import CUDA_TYPES
from convgen.errors import SpecError
from convgen.explain.report import explain
from convgen.frontends.model import Outdated
from convgen.ir.dtypes import EIGHT_BITS, Array
from convgen.ir.graph import Graph
from convgen.ir.named_sizes import Values
from convgen.ir.shapes import Shape, show
from convgen.net.building import Provenance, build_folder
from convgen.net.kernels import Kernel, kernels_of
from convgen.net.pickling import PicklesAlways, picklable
from convgen.net.twins import Specialiser, Twins
from convgen.nvrtc import Binary
from convgen.program.records import Group, Program, Strided
from convgen.program.target import target_named
from convgen.runtime.executor import Executor, Observer, PackedWeights
from convgen.runtime.extents import Extents
from convgen.runtime.gpu.calls import Calls
from convgen.runtime.gpu.executor import GpuExecutor
from convgen.runtime.gpu.libraries import library_of
from convgen.runtime.gpu.live import Prepared
from convgen.runtime.host_arrays import as_input, cells_of, in_library_of, to_numpy, writable
from convgen.runtime.selection import EMULATOR, compile_for, gpu_named, load_on
from convgen.runtime.sharing import shared

Progress = Callable[[Group], None]
Live = tuple[tuple[str, Strided], ...]  # the weights that come with a call, by their keys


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
        return self.run(self._bind(arrays, named), out=out, stream=stream)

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
            results = self._calls.run(library, inputs, self._outs(out), stream, self._on_gpu, weights_for)
            return self._returned(results)
        _check_progress(progress)
        arrays = self._on_host(inputs)
        net = self._for_shapes(shapes := _shapes_of(arrays))
        given = self._weights_for(weights, shapes)
        if net._follow and net._folds and not weights:
            net._present()
        live = {key: cells_of(net._weight_on_host(key, weight)) for key, weight in given.items()}
        program = net.program
        executor = net._executor(net.device, tuple((key, tensor) for key, (_, tensor) in live.items()))
        wanted = executor.extents.require(shapes).shapes[len(shapes) :]
        forms = {
            name: (shape, region.dtype.numpy)
            for (name, region), shape in zip(program.outputs.items(), wanted, strict=True)
        }
        outs = self._outs(out)
        if not self.spec.named_outputs:  # a twin's last layer may have another name
            outs = dict(zip(program.outputs, outs.values(), strict=False))
        targets = {name: writable(f"out for {name!r}", array, *forms[name]) for name, array in outs.items()}
        if any(np.shares_memory(*pair) for pair in combinations(targets.values(), 2)):
            raise SpecError("two arrays of out share memory; give each result an array of its own")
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
        inputs = self._on_host(self._bind(arrays, named))
        net = self._for_shapes(shapes := _shapes_of(inputs))
        graph = net._graph_at(net.program.sizes_in(shapes))
        stored = {name: graph[name].dtype.store(array) for name, array in inputs.items()}
        return self._returned(oracle.evaluate(graph, stored, net._present() or {}))

    def check(
        self, *arrays: Any, batch: int | None = None, progress: Progress | None = None, **named: Any
    ) -> Report:
        """Each fused group against the oracle, in the net and alone. What was not given is seeded."""
        if batch is not None and (arrays or named or not isinstance(batch, Integral) or batch < 1):
            raise SpecError("batch= is the size of the seeded inputs: give a whole number from 1, or inputs")
        _check_progress(progress)
        batch = batch and int(batch)
        net, inputs = self, None
        if arrays or named:
            inputs = self._on_host(self._bind(arrays, named))
            net = self._for_shapes(_shapes_of(inputs))
        elif batch:
            regions = self.program.typical.inputs.items()
            net = self._for_shapes({name: (batch, *region.shape[1:]) for name, region in regions})
        weights = net._packed if (checkpoint := net._present()) is None else checkpoint
        load = partial(net._load, net.device)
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
        batch = program.batch if batch is None else _whole_number("batch", batch)
        given = {name: _whole_number(name, value) for name, value in sizes.items()}
        packed = program.weights_bytes if self._follow else 0
        return program.at(typical | given).workspace_bytes(batch) + packed

    def __repr__(self) -> str:
        graph, count = self.spec.graph, sum(1 for _ in self.program.launches)
        return f"<Net {self.name}: {graph.dtype}, {count} kernels for {self.program.arch}, on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        """What lives on a device stays behind. The copy loads itself again when it is first called."""
        local = ("_lock", "_executors", "_packing", "_calls", "_twins")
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
        self._lock = threading.Lock()
        self._executors: dict[tuple[str, Live], Executor] = {}
        self._packing: dict[Live, tuple[Program, str]] = {}
        self._calls = Calls()
        # Warm calls on a GPU bypass the twins, so they would hold a dropped one and hide a busy one.
        self._twins = Twins(self.compilation, self._specialiser, on_change=self._calls.forget)

    def _weights_for(self, given: Mapping[str, Any] | None, shapes: dict[str, Shape]) -> Mapping[str, Any]:
        """Those that come with a call. A twin has read the source by itself, and may name them otherwise."""
        if given or not self._follow:
            return given or {}
        self._check_names(shapes)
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
        if live:
            load = partial(self._load_live, device, live)
        elif self._weights is not None:
            load = partial(self._load, device, self._weights)
        else:
            raise SpecError(
                f"{self.name} has no weights; pass weights= or --weights to run it, or only check it"
            )
        if device == EMULATOR:  # it serves one thread, and loading it costs little beside a run
            return load()
        with self._lock:
            if (device, live) not in self._executors:
                self._executors[device, live] = load()
        return self._executors[device, live]

    def _load(self, device: str, packed: PackedWeights) -> Executor:
        return load_on(device, self.program, self._binary_for(device), packed)

    def _load_live(self, device: str, live: Live) -> Executor:
        if live not in self._packing:
            self._check_weights(tensors := dict(live))
            self._packing[live] = with_packing(self.program, tensors)
        program, text = self._packing[live]
        constants, packer = dict(pack_buffers(program, {})), compile_for(device, program, text)
        return load_on(device, program, self._binary_for(device), constants, packer)

    def _binary_for(self, device: str) -> Binary:
        """A GPU may be another than the net was compiled on: the input's own, or one in another process."""
        return self.binary if device == EMULATOR else compile_for(device, self.program, self.source)

    def _weight_on_host(self, key: str, weight: Any) -> Array:
        array, wanted = to_numpy(f"the weight {key!r}", weight), self.spec.graph.stored_weights.get(key)
        if wanted and wanted.holds and (fault := coding_fault(array, wanted.holds)):
            raise SpecError(f"weights: {key!r} {fault}")
        return array

    def _check_weights(self, tensors: Mapping[str, Strided]) -> None:
        wanted = self.spec.graph.stored_weights
        if odd := sorted(tensors.keys() ^ wanted.keys(), key=str):
            raise SpecError(
                f"weights: {odd[0]!r} is {'missing' if odd[0] in wanted else 'not one of its own'}"
            )
        for key, (dtype, shape, _) in tensors.items():
            if shape != wanted[key].shape:
                raise SpecError(
                    f"weights: {key!r} is {show(shape)}, but its layer needs {show(wanted[key].shape)}"
                )
            if (holds := wanted[key].holds) in EIGHT_BITS and dtype != holds:
                raise SpecError(f"weights: {key!r} is {dtype}, but must be {holds}")
            if dtype not in CUDA_TYPES:
                raise SpecError(f"weights: {key!r} holds {dtype}; give one of {', '.join(CUDA_TYPES)}")

    def _on_gpu(
        self, shapes: dict[str, Shape], ordinal: int, weights: Mapping[str, Strided]
    ) -> tuple[GpuExecutor, Extents]:
        device, live = f"cuda:{ordinal}", tuple(weights.items())
        executor = self._executors.get((device, live))
        extents = executor.extents.find(shapes) if executor else None
        if not (extents and (self.program.fixed_batch or extents.sizes[0] in self.program.batches)):
            self._check_names(shapes)
            net = self._for_shapes({name: shapes[name] for name in self.program.inputs})
            executor = net._executor(device, live)
            extents = executor.extents.require(shapes)
        assert isinstance(executor, GpuExecutor)
        return executor, extents

    def _bind(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        bound = dict(zip(self.program.inputs, arrays), **named)  # noqa: B905 (the keyword slows every call)
        if len(bound) != len(arrays) + len(named):
            raise SpecError(f"{self.name} takes the inputs {list(self.program.inputs)}, each once")
        return bound

    def _check_names(self, inputs: Mapping[str, object]) -> None:
        if inputs.keys() != self.program.inputs.keys():
            raise SpecError(f"{self.name} takes the inputs {list(self.program.inputs)}, not {list(inputs)}")

    def _on_host(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        self._check_names(inputs)
        regions = self.program.inputs.items()
        return {name: as_input(f"the input {name!r}", inputs[name], region.dtype) for name, region in regions}

    def _for_shapes(self, shapes: dict[str, Shape]) -> "Net":
        return self._twins.for_shapes(shapes) or self

    def _graph_at(self, values: Values) -> Graph:
        return self.spec.at(values).graph

    def _outs(self, out: Any) -> dict[str, Any]:
        if out is None:
            return {}
        names = list(self.program.outputs)
        if isinstance(out, Mapping) and out.keys() <= set(names):
            return dict(out)
        if isinstance(out, Mapping) or len(names) > 1:
            raise SpecError(f"give out as a dict with keys from {names}")
        return {names[0]: out}

    def _returned(self, results: dict[str, Any]) -> Any:
        return results if self.spec.named_outputs else next(iter(results.values()))


def _check_progress(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise SpecError(f"progress: give a function, not {type(progress).__name__}")


def _whole_number(name: str, value: object) -> int:
    if not isinstance(value, Integral) or value < 0:
        raise SpecError(f"{name}: give a whole number from 0, not {value!r:.80}")
    return int(value)


def _shapes_of(arrays: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: array.shape for name, array in arrays.items()}
