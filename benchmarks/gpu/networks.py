"""`nets`: whole networks, beside the better of PyTorch in a CUDA graph and torch.compile, and TensorRT.

A GPU machine may lack the libraries that define them, so `prepare` traces each to a spec, with no weights.
"""

import importlib.util
import json
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from benchmarks.fusion import AIMS, traced
from benchmarks.gpu.run import NOT_RUN, Run
from benchmarks.gpu.timing import QUANTIZED, Job, Prepared, Timer, compiling_all
from convgen.cli.bench import print_measurements
from convgen.errors import SpecError
from convgen.frontends.model import Model
from convgen.measure import bench
from convgen.measure.bench import Measurement
from convgen.measure.worker import Worker

TABLE = "nets"
PARTS = {TABLE: [], "nets_speedup": {}}
HEADLINE, HEADLINE_AIM, MEAN_AIM = "resnet50", 1.5, 2
IN_INT8, INT8_AIM = f"{HEADLINE}_int8", 1.6  # over our own float16
EAGER, COMPILED, TENSORRT = "separate", "compiled", "tensorrt"
_BUILDING = 6  # the limit for torch.compile or TensorRT, in units of a row's


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in (*AIMS, IN_INT8):
        try:
            model = _in_int8() if name == IN_INT8 else traced(name)
            (folder / f"{name}.json").write_text(json.dumps(model.tables))
        except ModuleNotFoundError as error:
            print(f"{name} is not traced: {error}")


def _in_int8() -> Model:
    from benchmarks import eight_bits  # needs ONNX Runtime and timm

    return eight_bits.deployed(eight_bits.models_of(HEADLINE)[1])


def main(run: Run) -> bool:
    jobs = {job.name: job for job in _jobs(run.options.nets) if run.wants(job.name)}
    rows = {name: Measurement(name, error=NOT_RUN) for name in jobs}
    rows |= {row["name"]: Measurement(**row) for row in run.results[TABLE]}

    def record(row: Measurement) -> None:
        rows[row.name] = row
        run.results.put(TABLE, [asdict(each) for each in rows.values()])
        run.results.put("nets_speedup", {name: s for name, each in rows.items() if (s := speedup(each))})

    for row in list(rows.values()):
        record(row)
    steps = [(name, way) for name, way in _in_order(list(jobs)) if _is_left(rows[name], way)]
    unfinished = [jobs[name] for name in dict.fromkeys(name for name, _ in steps)]
    with compiling_all(run, unfinished) as futures, Worker() as worker, suppress(TimeoutError):
        prepared = {job.name: future for job, future in zip(unfinished, futures, strict=True)}
        timer = Timer(run, worker)
        while steps:
            (name, way), began = steps[0], time.monotonic()
            if way == EAGER or (timer.pytorch and not rows[name].error):
                for row in _step(timer, jobs[name], prepared[name], rows[name], way):
                    record(row)
                print(f"{name} {way} [{time.monotonic() - began:.0f} s]: {row.error or 'done'}", flush=True)
            steps.pop(0)

    print(f"\n{run.gpu.card}: whole networks, timed, in microseconds")
    print_measurements(list(rows.values()))
    print(*summary(list(rows.values())), sep="\n")
    if steps:
        print(f"left for the next run: {', '.join(map(' '.join, steps))}")
    return bool(steps) or any(row.error or row.failed_families for row in rows.values())


def speedup(row: Measurement) -> float | None:
    """Only once PyTorch has had both its ways."""
    theirs = [us for us in (row.cudnn_us, row.compiled_us) if us]
    return min(theirs) / row.convgen_us if theirs and row.convgen_us and _has_met(row, COMPILED) else None


def summary(rows: list[Measurement]) -> Iterator[str]:
    def against(figure: float, aim: float) -> str:
        return f"{figure:.2f}, which {'meets' if figure >= aim else 'MISSES'} the aim of {aim}"

    speedups = {row.name: s for row in rows if (s := speedup(row))}
    if HEADLINE in speedups:
        yield f"{HEADLINE}: PyTorch's best time over convgen's: {against(speedups[HEADLINE], HEADLINE_AIM)}"
    ours = {row.name: row.convgen_us for row in rows if row.convgen_us}
    if {HEADLINE, IN_INT8} <= ours.keys():
        gain = ours[HEADLINE] / ours[IN_INT8]
        yield f"{HEADLINE}: our time in float16 over int8's: {against(gain, INT8_AIM)}"
    if speedups:
        mean = geometric_mean(speedups.values())
        is_whole = speedups.keys() >= AIMS.keys()
        figure = (
            against(mean, MEAN_AIM)
            if is_whole
            else f"{mean:.2f}; the aim of {MEAN_AIM} is for all {len(AIMS)}"
        )
        yield f"its geometric mean on {len(speedups)} nets: {figure}"
    if engines := [row.tensorrt_us / row.convgen_us for row in rows if row.tensorrt_us and row.convgen_us]:
        mean = geometric_mean(engines)
        yield f"geometric mean of TensorRT's time over convgen's: {mean:.2f}, on {len(engines)}"
    for row in rows:
        for way, cause in row.pytorch_refused.items():
            if way.endswith((COMPILED, TENSORRT)):
                yield f"{row.name} has no {way} time: {cause}"


def _jobs(folder: Path) -> list[Job]:
    """The headline first."""
    paths = sorted(folder.glob("*.json"), key=lambda path: (not path.stem.startswith(HEADLINE), path.stem))
    if not paths:
        raise SpecError(f"{folder} holds no traced nets; run `gpu.sh prepare` where there is PyTorch")
    how = {"dtype": "float16", "layout": "channels_last"}
    return [
        Job(
            TABLE,
            QUANTIZED if path.stem == IN_INT8 else "network",
            json.loads(path.read_text()) | how | {"name": path.stem},
        )
        for path in paths
    ]


def _in_order(names: list[str]) -> list[tuple[str, str]]:
    """The headline's figures, then all that is quick, and then what takes minutes to build."""
    ways = [EAGER, COMPILED, *[TENSORRT] * bool(importlib.util.find_spec("tensorrt"))]
    steps = [(name, way) for way in ways for name in names if name != IN_INT8 or way == EAGER]
    return sorted(steps, key=lambda step: step[0] not in (HEADLINE, IN_INT8) or step[1] == TENSORRT)


def _is_left(row: Measurement, way: str) -> bool:
    return row.error == NOT_RUN or (way != EAGER and not row.error and not _has_met(row, way))


def _has_met(row: Measurement, way: str) -> bool:
    return any(variant.endswith(way) for variant in (*row.pytorch_us, *row.pytorch_refused))


def _step(
    timer: Timer, job: Job, prepared: Future[Prepared], row: Measurement, way: str
) -> Iterator[Measurement]:
    if way == EAGER:
        yield from timer.measurements(job, prepared)
    else:
        subject = timer.without(job, prepared.result(timer.run.left()).subject, dict(row.failed_families))
        yield bench.beside_pytorch(row, subject, timer.calling(_BUILDING), [way])
