"""Times on a GPU, beside cuDNN and `direct`. A result is checked before it is timed."""

import importlib.util
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import geometric_mean
from typing import Any, NamedTuple

from convgen.compiler.lowering.choice import kernels_for
from convgen.compiler.lowering.piece import Piece
from convgen.errors import Error, KernelFault
from convgen.ir.graph import Graph
from convgen.kernels.core.cost import floor_us
from convgen.kernels.core.task import Task
from convgen.measure.agreement import compare
from convgen.measure.ceilings import Ceilings
from convgen.measure.rig import Rig
from convgen.measure.trial import Trial, choice_in, comparable, reference_of, trial_of
from convgen.net.net import Net
from convgen.runtime.gpu.timing import race
from convgen.runtime.selection import gpu_named

ORACLE_MULTIPLY_ADDS = 5 * 10**9  # in one sample; more would keep the oracle busy for too long
EAGER = ("separate", "fused", "bare")  # of the ways to run a net in PyTorch
Call = Callable[..., Any]  # calls a function with its arguments in a worker, within a time limit


class WrongResult(Error):
    """A kernel ran, and gave a wrong answer."""


class FamilyFailure(Error):
    """One family's kernel was wrong, faulted or hung. `family` is as `kernels_for` gives it."""

    def __init__(self, family: str, cause: Error) -> None:
        super().__init__(f"the {family} kernel failed: {cause}")
        self.family, self.cause = family, cause


class Pair(NamedTuple):
    """A product or a fused group, alone, and its plain form."""

    name: str
    blamed: str
    alone: Trial
    reference: Trial


@dataclass(frozen=True)
class Subject:
    """A net with all that its measurement needs compiled. It pickles, so that any process can make it."""

    net: Net
    whole: Trial
    pairs: list[Pair]  # the distinct ones

    @cached_property
    def graph(self) -> Graph:
        """At the typical sizes, as all that is measured is."""
        return self.net.spec.at(self.net.program.sizes.typical).graph


@dataclass(frozen=True)
class KernelTime:
    group: str
    family: str
    us: float
    layers: tuple[str, ...] = ()  # that its group computes


@dataclass(frozen=True)
class Measurement:
    name: str
    convgen_us: float | None = None
    cudnn_us: float | None = None  # the best of PyTorch's ways to do the same work, torch.compile aside
    floor_us: float | None = None
    direct_us: float | None = None
    bare_us: float | None = None  # cuDNN's convolution with no bias or activation
    compiled_us: float | None = None  # torch.compile
    tensorrt_us: float | None = None
    tflops: float | None = None
    families: list[str] = field(default_factory=list)
    schedule: dict[str, int] | None = None  # of a lone group
    checked: list[str] = field(default_factory=list)
    pytorch_us: dict[str, float] = field(default_factory=dict)
    pytorch_refused: dict[str, str] = field(default_factory=dict)
    kernels: list[KernelTime] = field(default_factory=list)  # of a net of several
    failed_families: dict[str, str] = field(default_factory=dict)  # that were tried before those timed
    error: str | None = None

    @property
    def speedup(self) -> float | None:
        return self.cudnn_us / self.convgen_us if self.cudnn_us and self.convgen_us else None

    @property
    def bare_speedup(self) -> float | None:
        return self.bare_us / self.convgen_us if self.bare_us and self.convgen_us else None


def prepare(net: Net) -> Subject:
    gpu, graph, program = gpu_named(net.device), net.spec.graph, net.program
    groups = {group.name: group for group in program.groups if net.compilation.task_of(group)}
    pieces = [piece for piece in net.compilation.pieces if piece.name in groups]
    whole = Trial.of(program, net.binary, graph.dtype)

    def pair(piece: Piece) -> Pair:
        is_whole = len(program.groups) == 1
        alone = whole if is_whole else trial_of(piece, choice_in(groups[piece.name], piece), gpu)
        return Pair(
            piece.name, kernels_for(groups[piece.name].family, piece.task), alone, reference_of(piece, gpu)
        )

    with ThreadPoolExecutor() as compilers:
        pairs = list(compilers.map(pair, comparable(pieces)))
    return Subject(net, whole, pairs)


def measure(subject: Subject, ceilings: Ceilings, call: Call, with_direct: bool = True) -> Measurement:
    """convgen's side alone."""
    net, groups = subject.net, subject.net.program.groups
    checked = _check(subject, call)
    lone = subject.pairs[0] if len(groups) == len(subject.pairs) == 1 else None
    with _blaming(lone.blamed) if lone else nullcontext():
        us, kernels = call(time_alone, net.device, subject.whole)
    return Measurement(
        name=net.name,
        convgen_us=us,
        floor_us=sum(floor_us(_with_ceilings(task.typical, ceilings)) for task in net.compilation.tasks),
        direct_us=call(time_briefly, net.device, lone.reference) if with_direct and lone else None,
        tflops=2 * _multiply_adds(subject.graph) / us / 1e6,
        families=sorted({group.family for group in groups}),
        schedule=groups[0].schedule if len(groups) == 1 else None,
        checked=checked,
        kernels=kernels,
    )


def beside_pytorch(
    alone: Measurement, subject: Subject, call: Call, ways: Collection[str] = EAGER
) -> Measurement:
    """Our kernels have run by now, so whatever goes wrong here is PyTorch's, and our time stands."""
    net = subject.net
    try:
        times, refused = call(time_with_pytorch, net.device, subject.whole, subject.graph, ways)
    except (Error, RuntimeError) as error:
        failed = "every way" if set(EAGER) <= set(ways) else " ".join(ways)
        cause = str(error).strip().splitlines()[-1]
        return replace(alone, pytorch_refused=alone.pytorch_refused | {failed: cause})
    raced = times.pop("convgen")
    # Of several races, our slowest time stands.
    ours = max(raced, alone.convgen_us or 0) if alone.pytorch_us else raced
    times = alone.pytorch_us | times

    def best(*calls: str) -> float | None:
        return min((us for variant, us in times.items() if variant.endswith(calls)), default=None)

    return replace(
        alone,
        convgen_us=ours,
        cudnn_us=best("separate", "fused"),
        bare_us=best("bare"),
        compiled_us=best("compiled"),
        tensorrt_us=best("tensorrt"),
        tflops=2 * _multiply_adds(subject.graph) / ours / 1e6,
        pytorch_us=times,
        pytorch_refused=alone.pytorch_refused | refused,
    )


def has_pytorch() -> bool:
    """Whether PyTorch is installed, and built for CUDA."""
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())


def summary(measurements: Iterable[Measurement]) -> list[str]:
    """Losses and failures are said as plainly as wins."""
    rows = list(measurements)
    lines = []
    if speedups := {row.name: row.speedup for row in rows if row.speedup}:
        headline = (
            f"geometric mean of cuDNN's time over convgen's: {geometric_mean(speedups.values()):.2f}, "
            f"on {len(speedups)} of {len(rows)} rows"
        )
        if bare := [row.bare_speedup for row in rows if row.bare_speedup]:
            headline += (
                f"; with no bias or activation on cuDNN's side: {geometric_mean(bare):.2f}, on {len(bare)}"
            )
        losses = [
            f"{name} ({s:.2f}x)" for name, s in sorted(speedups.items(), key=lambda row: row[1]) if s < 1
        ]
        lines += [
            headline,
            f"slower than cuDNN on {len(losses)}" + (f": {', '.join(losses)}" if losses else ""),
        ]
    for row in rows:
        lines += [f"FAILED {row.name} on {family}: {cause}" for family, cause in row.failed_families.items()]
        lines += [f"FAILED {row.name}: {row.error}"] * bool(row.error)
    return lines


def time_alone(device: str, trial: Trial) -> tuple[float, list[KernelTime]]:
    gpu = gpu_named(device)
    owners = [group for group in trial.program.groups for _ in group.launches]
    with Rig(gpu, trial) as rig:
        us = race(gpu, {"convgen": rig.contender(rig.copies())})["convgen"]
        times = rig.launch_times() if len(owners) > 1 else []
    return us, [
        KernelTime(group.name, group.family, each, group.layers)
        for group, each in zip(owners, times, strict=False)
    ]


def time_briefly(device: str, trial: Trial) -> float:
    """On one set of buffers, for a kernel that can take a thousand times as long as the others."""
    with Rig(gpu := gpu_named(device), trial) as rig:
        return race(gpu, {"trial": rig.contender(1)}, brief=True)["trial"]


def time_with_pytorch(
    device: str, trial: Trial, graph: Graph, ways: Collection[str]
) -> tuple[dict[str, float], dict[str, str]]:
    from convgen.measure.cudnn import race_pytorch

    with Rig(gpu := gpu_named(device), trial) as rig:
        return race_pytorch(gpu, {"convgen": rig.contender(rig.copies())}, graph, ways)


def against_the_oracle(net: Net, batch: int | None = None) -> None:
    if not (report := net.check(batch=batch)):
        raise WrongResult(report.verdict)


def _check(subject: Subject, call: Call) -> list[str]:
    """Raises, or says what was compared."""
    net, graph, checked = subject.net, subject.graph, []
    for name, blamed, alone, reference in subject.pairs:
        with _blaming(blamed):
            if cause := call(compare, gpu_named(net.device).ordinal, alone, reference):
                raise WrongResult(f"{name!r}: {cause}")
        checked = ["each product and fused group against its plain form, at full size"]
    if not checked or (
        len(net.compilation.tasks) > 1 and _multiply_adds(graph) <= ORACLE_MULTIPLY_ADDS * subject.whole.batch
    ):
        call(against_the_oracle, net, None if graph.fixed_batch else graph.batches.least)
        checked.append("every group against the oracle, on one sample")
    return checked


@contextmanager
def _blaming(family: str) -> Iterator[None]:
    try:
        yield
    except (WrongResult, KernelFault) as error:
        raise FamilyFailure(family, error) from None


def _multiply_adds(graph: Graph) -> int:
    return sum(map(graph.multiply_adds, graph))


def _with_ceilings(task: Task[Any], ceilings: Ceilings) -> Task[Any]:
    target = replace(
        task.target,
        memory_gb_per_s=ceilings.copy_gb_per_s or task.target.memory_gb_per_s,
        tensor_tflops=ceilings.float16_tflops or task.target.tensor_tflops,
        float32_tflops=ceilings.float32_tflops or task.target.float32_tflops,
    )
    return replace(task, target=target)
