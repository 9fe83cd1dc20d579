"""`train`: both gradients of the layer suite, and whole training steps, beside cuDNN."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from benchmarks import training_overhead
from benchmarks.gpu.run import CORES, NOT_RUN, Run, one_of_each_first, text_of
from benchmarks.gpu.timing import Job, Timer, compiling_all, doing_without
from benchmarks.layers import input_gradient_of, weight_gradient_of
from convgen.cli.bench import print_measurements
from convgen.errors import Error
from convgen.measure.bench import Measurement
from convgen.measure.worker import Worker

GRADIENTS = {"input_gradients": input_gradient_of, "weight_gradients": weight_gradient_of}
STEPS, CALLS = "training_steps", "training_call_us"
NETS = ("resnet50", "convnext_tiny")
PARTS = {**{table: [] for table in (*GRADIENTS, STEPS)}, CALLS: None}

MEAN_AIM, WEAK_AIM, WEAK_KINDS = 1.25, 3, ("depthwise", "grouped")
_CHECKERS = min(CORES, 8)  # each has a context and a layer's tensors on the GPU
_PATIENCE = 6  # for a net's step, in units of a row's limit


def main(run: Run) -> bool:
    tables = {
        table: {row["name"]: Measurement(**row) for row in run.results[table]}
        for table in (*GRADIENTS, STEPS)
    }

    def record(table: str, row: Measurement) -> None:
        tables[table][row.name] = row
        run.results.put(table, [asdict(each) for each in tables[table].values()])

    def is_left(table: str, name: str) -> bool:
        return name not in tables[table] or tables[table][name].error == NOT_RUN

    firsts, rest = one_of_each_first(run.rows, lambda row: row["family"])
    jobs = [
        Job(table, row["family"], spec(row)) for row in (*firsts, *rest) for table, spec in GRADIENTS.items()
    ]
    jobs = [job for job in jobs if run.wants(job.name, job.kind, job.table) and is_left(job.table, job.name)]
    nets = [name for name in NETS if run.wants(name, STEPS) and is_left(STEPS, name)]
    for table, name in [*((job.table, job.name) for job in jobs), *((STEPS, name) for name in nets)]:
        record(table, Measurement(name, error=NOT_RUN))

    with compiling_all(run, jobs) as prepared, Worker() as worker, suppress(TimeoutError):
        timer = Timer(run, worker)
        for job, compiling in zip(jobs, prepared, strict=True):
            began = time.monotonic()
            for row in timer.measurements(job, compiling):
                record(job.table, row)
            print(
                f"{job.table} {job.name} [{time.monotonic() - began:.0f} s]: {row.error or 'done'}",
                flush=True,
            )
        for name in nets:
            record(STEPS, row := _step(timer, name))
            print(f"{STEPS} {name}: {row.error or 'done'}", flush=True)
        if timer.pytorch and run.wants(CALLS) and not run.results[CALLS]:
            with doing_without("the time of a converted layer's call"):
                run.results.put(CALLS, timer.calling(2)(training_overhead.on_gpu))

    for table, rows in tables.items():
        if rows:
            print(f"\n{run.gpu.card}: {table}, timed, in microseconds")
            print_measurements(list(rows.values()))
    kinds = {row["name"]: row["family"] for row in run.rows}
    print(*summary([row for table in GRADIENTS for row in tables[table].values()], kinds), sep="\n")
    return any(row.error or row.failed_families for rows in tables.values() for row in rows.values())


def summary(rows: list[Measurement], kinds: dict[str, str]) -> Iterator[str]:
    weak = [row for row in rows if kinds.get(row.name) in WEAK_KINDS]
    for what, some, aim in (
        ("gradients", rows, MEAN_AIM),
        ("of depthwise and grouped layers", weak, WEAK_AIM),
    ):
        if speedups := [row.speedup for row in some if row.speedup]:
            mean = geometric_mean(speedups)
            yield (
                f"geometric mean of cuDNN's time over convgen's on {len(speedups)} of {len(some)} {what}: "
                f"{mean:.2f}, which {'meets' if mean >= aim else 'MISSES'} the aim of {aim}"
            )


def _step(timer: Timer, name: str) -> Measurement:
    """Several processes check its layers, and so leave their kernels in the cache."""
    if not timer.pytorch:
        return Measurement(name, error="it needs PyTorch for CUDA")
    run = timer.run
    seconds = _PATIENCE * run.options.row_seconds

    def check(share: int) -> None:
        with Worker() as worker:
            run.call(worker, seconds, _in_steps, "check_layers", name, run.gpu.name, share, _CHECKERS)

    try:
        with ThreadPoolExecutor(_CHECKERS) as checkers:
            list(checkers.map(check, range(_CHECKERS)))
        times = run.call(timer.worker, seconds, _in_steps, "race_steps", name, run.gpu.name)
    except (Error, RuntimeError) as error:
        return Measurement(name, error=text_of(error))
    checked = ["each layer's result and gradients against PyTorch's, at full size"]
    return Measurement(name, times["convgen"], times["cudnn"], checked=checked)


def _in_steps(function: str, *arguments: object) -> Any:
    """Only a worker imports PyTorch."""
    from benchmarks.gpu import steps

    return getattr(steps, function)(*arguments)
