"""Running groups alone, on inputs that are written straight into their buffers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from convgen import oracle
from convgen.check.known import Known
from convgen.check.moments import as_a_layer, right_result
from convgen.check.probes import Diet, Probe
from convgen.check.report import GroupReport, Progress
from convgen.check.values import draw
from convgen.checkpoint import Checkpoint
from convgen.errors import KernelFault
from convgen.ir.dtypes import Array
from convgen.ir.graph import Graph, Node
from convgen.ir.pooling import MaxTaps
from convgen.program.records import Region, Role
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Chunk, Executor
from convgen.runtime.gpu.device import POISON

# A GPU lets a kernel write past its buffer, so there each one has this many untouched bytes on both sides.
MARGIN = 2**16


def failed_probes(
    probes: Iterable[Probe], graph: Graph, executor: Executor, checkpoint: Checkpoint, progress: Progress
) -> Iterator[GroupReport]:
    by_diet: dict[Diet, list[Probe]] = defaultdict(list)
    waiting = {group.name: group for group in executor.program.groups}
    for probe in probes:
        by_diet[probe.diet].append(probe)
    for diet, fed in by_diet.items():
        for turn in range(diet.rounds):
            with ExitStack() as cleanup:
                stand = _Stand(Known(graph, checkpoint), executor, diet, turn, cleanup)
                for probe in fed:
                    group, setting = (
                        probe.group,
                        f"alone, on probing inputs at a batch of {stand.samples(probe)}",
                    )
                    try:
                        report = stand.run(probe)
                    except KernelFault as fault:
                        yield GroupReport.failed(group, f"{setting}: {fault}")
                        return  # a GPU is of no more use after one
                    if not report.ok:
                        yield replace(report, detail=f"{setting}: {report.detail}")
                    if waiting.pop(group.name, None):
                        progress(group)
    for group in waiting.values():
        progress(group)


class _Stand:
    """Buffers and inputs for one round of a diet, each made when a probe first needs it."""

    def __init__(self, known: Known, executor: Executor, diet: Diet, turn: int, cleanup: ExitStack) -> None:
        self._known, self._executor, self._cleanup = known, executor, cleanup
        self._diet, self._turn = diet, turn
        self._program, self._device = executor.program, executor.device
        self._margin = 0 if isinstance(self._device, EmulatedDevice) else MARGIN
        self._random = np.random.default_rng(turn)
        self._addresses: dict[str, int] = {}
        self._weights = next(executor.chunks({}, {}, diet.batch)).addresses
        self._filled: set[Region] = set()

    def samples(self, probe: Probe) -> int:
        return self._samples(next(iter(probe.sources), self._known.graph[probe.group.holds]))

    def run(self, probe: Probe) -> GroupReport:
        group, executor = probe.group, self._executor
        chunk = Chunk(self._diet.batch, {name: self._address(name) for name in group.buffers})
        # The oracle takes the batch from a known value, and a group may read only constants.
        for node in probe.sources or self._known.graph.inputs[:1]:
            if node.name not in self._known.values:
                self._known.learn(node.name, self._drawn(node))
        for region, value in self._read_by(probe):
            if region not in self._filled:
                self._filled.add(region)
                executor.write(region, chunk, value())
        executor.run_group(group, chunk, probe.sm_count(self._device.sm_count))
        if any(map(self._overrun, chunk.addresses.keys() - self._weights.keys())):
            return GroupReport.failed(group, "it writes outside its buffers; the emulator names the line")
        known, verdicts = self._known.branch(), []
        for each in group.results:
            basis, actual = as_a_layer(known, each, executor.read(each.result, chunk))
            verdicts.append(self._compare(probe, basis.expect(each.holds, each.rewrites_weights), actual))
            basis.learn(each.holds, actual)  # a later stage is held to exactly what was stored
        return GroupReport.compared(group, next((each for each in verdicts if not each.ok), verdicts[-1]))

    def _compare(self, probe: Probe, expected: oracle.Expected, actual: Array) -> oracle.Comparison:
        if probe.spreads_nans:
            spread = np.isnan(actual) & self._holed(probe).reshape(-1, *[1] * (actual.ndim - 1))
            actual = np.where(spread, expected.value, actual.astype(np.float64))
        return oracle.compare(actual, expected)

    def _holed(self, probe: Probe) -> Array:
        """Which samples have a NaN or an infinity in their input."""
        holed = np.zeros(1, bool)
        for node in probe.sources:
            holes = ~np.isfinite(self._known.values[node.name])
            holed = holed | holes.reshape(1 if self._program.fixed_batch else len(holes), -1).any(1)
        return holed

    def _samples(self, node: Node) -> int:
        return self._diet.batch if self._known.graph.follows_batch(node.name) else node.shape[0]

    def _drawn(self, node: Node) -> Array:
        graph, diet, count = self._known.graph, self._diet, self._samples(node)
        if isinstance(node.op, MaxTaps):  # only those that a pool can give point inside its input
            pooled = graph[node.inputs[0]]
            shape = (count, *pooled.shape[1:])
            return oracle.expect(graph, node.name, {pooled.name: self._random.random(shape)}, {}).value
        kinds = diet.mixture.kinds(count * diet.rounds)[self._turn * count :][:count]
        readers = (graph[name] for name in graph.flow.successors(node.name))
        lengths = {
            n for reader in readers for name in (reader.name, *reader.inputs) for n in graph[name].shape
        }
        return draw(self._random, kinds, node.shape[1:], node.dtype, tuple(sorted(lengths)))

    def _read_by(self, probe: Probe) -> Iterator[tuple[Region, Callable[[], Array]]]:
        inputs, buffers = self._program.inputs, probe.group.buffers
        for node in probe.sources:
            if node.name in inputs and inputs[node.name].start.buffer in buffers:
                yield inputs[node.name], partial(self._known.values.__getitem__, node.name)
        for holder in probe.holders:
            yield holder.result, partial(right_result, self._known, holder)

    def _address(self, name: str) -> int:
        if name in self._weights:
            return self._weights[name]
        if name not in self._addresses:
            start = self._device.allocate(self._size(name) + 2 * self._margin)
            self._cleanup.callback(self._device.free, start)
            self._addresses[name] = start + self._margin
            if self._program.buffers[name].role is Role.ZEROED:
                self._device.zero(self._addresses[name], self._size(name))
        return self._addresses[name]

    def _overrun(self, name: str) -> bool:
        margins = (self._addresses[name] - self._margin, self._addresses[name] + self._size(name))
        return any((self._device.read(start, self._margin) != POISON).any() for start in margins)

    def _size(self, name: str) -> int:
        return self._program.buffers[name].size(batch=self._diet.batch)
