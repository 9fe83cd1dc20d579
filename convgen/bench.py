"""Times on a GPU, beside cuDNN and `direct`. A result is checked before it is timed."""

import importlib.util
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Any

from convgen.dtypes import DType
from convgen.errors import Error
from convgen.ir.graph import Graph
from convgen.kernels.cost import floor_us
from convgen.kernels.task import Task
from convgen.lowering.lower import Piece, pieces_of
from convgen.net import Net
from convgen.runtime.gpu.device import Gpu, open_gpu
from convgen.runtime.gpu.driver import call, cuda
from convgen.runtime.gpu.timing import Contender, race
from convgen.runtime.selection import gpu_named
from convgen.target import target_named
from convgen.trials.agreement import compare
from convgen.trials.rig import Rig
from convgen.trials.trial import DIRECT, Trial, choice_in, convolutions, trial_of

ORACLE_MULTIPLY_ADDS = 5 * 10**9  # in one sample; more would keep the oracle busy for too long


class WrongResult(Error):
    """A kernel ran, and gave a wrong answer."""


@dataclass(frozen=True)
class Ceilings:
    """Measured on the card. Where one is None, the data sheet of the target's typical card stands in."""

    copy_gb_per_s: float | None = None
    float16_tflops: float | None = None
    float32_tflops: float | None = None


@dataclass(frozen=True)
class Entrant:
    """A net with all that its measurement needs compiled. It pickles, so that any process can make it."""

    net: Net
    whole: Trial
    pairs: list[tuple[str, Trial, Trial]]  # each distinct convolution, alone, and its twin on `direct`
    tasks: list[Task[Any]]


@dataclass(frozen=True)
class Measurement:
    name: str
    convgen_us: float | None = None
    cudnn_us: float | None = None  # the best of PyTorch's ways to do the same work, torch.compile aside
    floor_us: float | None = None
    direct_us: float | None = None
    bare_us: float | None = None  # cuDNN's convolution with no bias or activation
    compiled_us: float | None = None  # torch.compile
    tflops: float | None = None
    families: list[str] = field(default_factory=list)
    schedule: dict[str, int] | None = None  # of a lone group
    checked: list[str] = field(default_factory=list)
    pytorch_us: dict[str, float] = field(default_factory=dict)
    pytorch_refused: dict[str, str] = field(default_factory=dict)
    error: str | None = None

    @property
    def speedup(self) -> float | None:
        return self.cudnn_us / self.convgen_us if self.cudnn_us and self.convgen_us else None


def enter(net: Net) -> Entrant:
    gpu, graph, program = gpu_named(net.device), net.spec.graph, net.program
    target, groups = target_named(program.arch), {group.name: group for group in program.groups}
    whole = Trial.of(program, net.binary, graph.dtype)

    def pair(piece: Piece) -> tuple[str, Trial, Trial]:
        alone = whole if len(groups) == 1 else trial_of(piece, choice_in(groups[piece.name], piece), gpu)
        return piece.name, alone, trial_of(piece, DIRECT, gpu)

    with ThreadPoolExecutor() as compilers:
        pairs = list(compilers.map(pair, convolutions(graph, target)))
    return Entrant(net, whole, pairs, [piece.task for piece in pieces_of(graph, target)])


def measure(entrant: Entrant, ceilings: Ceilings, pytorch: bool, compiled: bool = False) -> Measurement:
    net, gpu = entrant.net, gpu_named(entrant.net.device)
    checked = _check(entrant, gpu)
    with Rig(gpu, entrant.whole) as rig:
        contenders = {"convgen": rig.contender(rig.copies())}
        if pytorch:
            from convgen.trials.cudnn import race_pytorch

            times, refused = race_pytorch(gpu, contenders, net.spec.graph, compiled)
        else:
            times, refused = race(gpu, contenders), {}
    ours = times.pop("convgen")

    def best(*calls: str) -> float | None:
        return min((us for variant, us in times.items() if variant.endswith(calls)), default=None)

    groups = net.program.groups
    return Measurement(
        name=net.name,
        convgen_us=ours,
        cudnn_us=best("separate", "fused"),
        floor_us=sum(floor_us(_with_ceilings(task, ceilings)) for task in entrant.tasks),
        direct_us=_direct_us(gpu, entrant.pairs[0][2]) if len(groups) == len(entrant.pairs) == 1 else None,
        bare_us=best("bare"),
        compiled_us=best("compiled"),
        tflops=2 * _multiply_adds(net.spec.graph) / ours / 1e6,
        families=sorted({group.family for group in groups}),
        schedule=groups[0].schedule if len(groups) == 1 else None,
        checked=checked,
        pytorch_us=times,
        pytorch_refused=refused,
    )


def has_pytorch() -> bool:
    """Whether PyTorch is installed, and built for CUDA."""
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())


def measure_ceilings(ordinal: int, pytorch: bool) -> Ceilings:
    gpu = open_gpu(ordinal)
    size = min(20 * gpu.l2_bytes, gpu.memory_bytes // 8)
    start = gpu.allocate(2 * size)
    try:
        copy = Contender(lambda: call(cuda.cuMemcpyDtoDAsync, start + size, start, size, gpu.stream))
        copy_gb_per_s = 2 * size / race(gpu, {"copy": copy})["copy"] / 1e3
    finally:
        gpu.free(start)
    if not pytorch:
        return Ceilings(copy_gb_per_s)
    from convgen.trials.cudnn import matrix_tflops

    return Ceilings(copy_gb_per_s, matrix_tflops(gpu, DType.FLOAT16), matrix_tflops(gpu, DType.FLOAT32))


def summary(measurements: Iterable[Measurement]) -> list[str]:
    """Losses and failures are said as plainly as wins."""
    rows = list(measurements)
    speedups = {row.name: row.speedup for row in rows if row.speedup}
    lines = []
    if speedups:
        losses = [
            f"{name} ({s:.2f}x)" for name, s in sorted(speedups.items(), key=lambda row: row[1]) if s < 1
        ]
        lines.append(
            f"geometric mean of cuDNN's time over convgen's: {geometric_mean(speedups.values()):.2f}, "
            f"on {len(speedups)} of {len(rows)} rows"
        )
        lines.append(f"slower than cuDNN on {len(losses)}" + (f": {', '.join(losses)}" if losses else ""))
    return lines + [f"FAILED {row.name}: {row.error}" for row in rows if row.error]


def _check(entrant: Entrant, gpu: Gpu) -> list[str]:
    """Raises WrongResult, or says what was compared."""
    net, checked = entrant.net, []
    for name, alone, reference in entrant.pairs:
        if cause := compare(gpu.ordinal, alone, reference):
            raise WrongResult(f"{name!r}: {cause}")
        checked = ["each convolution against direct, at full size"]
    graph = net.spec.graph
    if not checked or (
        len(entrant.tasks) > 1 and _multiply_adds(graph) <= ORACLE_MULTIPLY_ADDS * entrant.whole.batch
    ):
        if not (report := net.check(batch=None if graph.fixed_batch else 1)):
            raise WrongResult(report.verdict)
        checked.append("every group against the oracle, on one sample")
    return checked


def _direct_us(gpu: Gpu, trial: Trial) -> float:
    """Apart from the others and on one set of buffers, since it can take a thousand times as long."""
    with Rig(gpu, trial) as rig:
        return race(gpu, {"direct": rig.contender(1)}, brief=True)["direct"]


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
