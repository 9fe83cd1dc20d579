"""`time`: the layer suite and ResNet-50, beside cuDNN. Every core compiles, and one worker times."""

import multiprocessing
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from benchmarks import call_overhead
from benchmarks.first_contact import shrunk, unvetted
from benchmarks.gpu.run import (
    CORES,
    NOT_RUN,
    REPLACEABLE,
    ROOT,
    Run,
    among,
    kernels_in,
    one_of_each_first,
    text_of,
)
from benchmarks.layers import Row, spec_of, with_open_axes
from convgen.api import read_model
from convgen.cli.bench import print_measurements
from convgen.errors import Error, KernelFault
from convgen.measure import bench
from convgen.measure.bench import FamilyFailure, Measurement, Subject
from convgen.measure.ceilings import Ceilings, memory_rates, with_matrix_rates
from convgen.measure.trial import Trial
from convgen.measure.tune import final
from convgen.measure.worker import Worker
from convgen.net.net import Net
from convgen.program.target import PORTABLE

PORTABLE_TABLE = f"layers_{PORTABLE.name}"
# Batch, heads, length and depth, and whether it is causal.
ATTENTION = {
    "whisper_encoder": ([8, 20, 1500, 64], False),
    "sd_unet": ([2, 8, 4096, 40], False),
    "sd_vae": ([1, 1, 4096, 512], False),
    "vit_base": ([64, 12, 197, 64], False),
    "causal": ([2, 32, 4096, 128], True),
}
QUANTIZED = "quantized network"  # a kind of job that PyTorch has no way to run in eight bits
NAMED_TABLE = "named_sizes"
# As printed: the headline comes last.
TABLES = ("float32", "attention", PORTABLE_TABLE, NAMED_TABLE, "networks", "layers")
PARTS = {
    "ceilings": None,
    "call_us_with_driver": None,
    "named_over_fixed": {},
    **{table: [] for table in TABLES},
}

MOST_NAMED_OVER_FIXED = 1.05  # the aim


@dataclass(frozen=True)
class Job:
    table: str
    kind: str
    spec: dict[str, Any]
    small: dict[str, Any] | None = None  # the same layer on `direct`, small enough for the oracle
    arch: str | None = None
    fixed: dict[str, Any] | None = None  # the same net with no named size

    @property
    def name(self) -> str:
        return str(self.spec["name"])


@dataclass(frozen=True)
class Prepared:
    subject: Subject
    small: Net | None
    fixed: Trial | None


def main(run: Run) -> bool:
    measured = {table: {row["name"]: row for row in run.results[table]} for table in TABLES}
    jobs = [
        job
        for job in _jobs(run)
        if run.wants(job.name, job.kind, job.table)
        and measured[job.table].get(job.name, {"error": NOT_RUN})["error"] == NOT_RUN
    ]

    def record(job: Job, row: Measurement) -> None:
        measured[job.table][job.name] = asdict(row)
        run.results.put(job.table, list(measured[job.table].values()))

    for job in jobs:
        record(job, Measurement(job.name, error=NOT_RUN))
    with compiling_all(run, jobs) as prepared, Worker() as worker, suppress(TimeoutError):
        timer = Timer(run, worker)
        for job, compiling in zip(jobs, prepared, strict=True):
            began = time.monotonic()
            for row in timer.measurements(job, compiling):
                record(job, row)
            outcome = row.error or f"{row.convgen_us:.1f} us, cuDNN {row.cudnn_us or float('nan'):.1f}"
            print(f"{job.table} {job.name} [{time.monotonic() - began:.0f} s]: {outcome}", flush=True)
        timer.time_calls()

    print(f"\n{run.gpu.card}: {run.results['ceilings']}")
    tables = {table: [Measurement(**row) for row in run.results[table]] for table in TABLES}
    for table, rows in tables.items():
        if rows:
            print(f"\n{table}, timed, in microseconds")
            print_measurements(rows)
    for name, times in run.results["named_over_fixed"].items():
        verdict = "within" if times["ratio"] <= MOST_NAMED_OVER_FIXED else "PAST"
        print(f"{name}: named sizes take {times['ratio']:.3f} of the fixed time, {verdict} the aim")
    return any(row.error or row.failed_families for rows in tables.values() for row in rows)


@contextmanager
def compiling_all(run: Run, jobs: list[Job]) -> Iterator[list[Future[Prepared]]]:
    compilers = ProcessPoolExecutor(max(CORES - 1, 1), multiprocessing.get_context("spawn"))
    try:
        yield [compilers.submit(_prepare, job, set(run.results.left_out)) for job in jobs]
    finally:
        compilers.shutdown(cancel_futures=True)


def _jobs(run: Run) -> list[Job]:
    """What matters most comes first: one row of each family, and ResNet-50."""

    def job(table: str, row: Row, dtype: str = "float16", arch: str | None = None) -> Job:
        return Job(table, row["family"], spec_of(row, dtype), None if arch else shrunk(row, dtype), arch)

    def named(kind: str, spec: dict[str, Any]) -> Job:
        return Job(NAMED_TABLE, kind, with_open_axes(spec), fixed=spec)

    resnet = read_model(ROOT / "specs/resnet50.toml").tables | {"layout": "channels_last"}
    networks = [resnet | {"name": f"resnet50_batch{n}", "input": [n, 3, 224, 224]} for n in (128, 1)]
    firsts, rest = one_of_each_first(run.rows, lambda row: row["family"])
    portable = [*firsts, *rest] if run.target.capability > PORTABLE.capability else []
    return [
        *(job("layers", row) for row in firsts),
        *(Job("networks", "network", spec) for spec in networks),
        *(job("layers", row) for row in rest),
        *(Job("attention", "attention", _attention(name, *row)) for name, row in ATTENTION.items()),
        *(named("network", spec) for spec in networks),
        *(named(row["family"], spec_of(row)) for row in firsts),
        *(job(PORTABLE_TABLE, row, arch=PORTABLE.name) for row in portable),
        *(job("float32", row, "float32") for row in run.rows if row["family"] == "dense"),
    ]


def _attention(name: str, shape: list[int], causal: bool) -> dict[str, Any]:
    layers = [{"op": "attention", "from": ["q", "k", "v"], "is_causal": causal}]
    inputs = dict.fromkeys("qkv", shape)
    return {
        "name": f"attention_{name}",
        "inputs": inputs,
        "dtype": "float16",
        "layout": "channels_first",
        "layers": layers,
    }


def _prepare(job: Job, distrusted: Collection[str]) -> Prepared:
    fixed = unvetted(job.fixed, job.arch, distrusted) if job.fixed else None
    return Prepared(
        bench.prepare(unvetted(job.spec, job.arch, distrusted)),
        unvetted(job.small) if job.small else None,
        Trial.of(fixed.program, fixed.binary, fixed.spec.graph.dtype) if fixed else None,
    )


def _pytorch_versions() -> dict[str, str]:
    from convgen.measure.cudnn import versions

    return versions()


@contextmanager
def doing_without(figure: str) -> Iterator[None]:
    try:
        yield
    except (Error, RuntimeError) as error:
        print(f"not measured: {figure}: {text_of(error)}", flush=True)


class Timer:
    def __init__(self, run: Run, worker: Worker) -> None:
        self.run, self.worker = run, worker
        self.pytorch, self.ceilings = False, Ceilings(**run.results.get("ceilings") or {})
        call = self.calling(2)
        if not self.ceilings.copy_gb_per_s:
            with doing_without("the memory's rates"):
                self.ceilings = call(memory_rates, run.gpu.ordinal)
        with doing_without("PyTorch's matrix rates"):
            self.pytorch = call(bench.has_pytorch)
            if self.pytorch:
                run.results.add("versions", call(_pytorch_versions))
            if self.pytorch and not self.ceilings.float16_tflops:
                self.ceilings = call(with_matrix_rates, run.gpu.ordinal, self.ceilings)
        run.results.put("ceilings", asdict(self.ceilings))

    def measurements(self, job: Job, compiling: Future[Prepared]) -> Iterator[Measurement]:
        """The row, each time that more of it is known."""
        failed: dict[str, str] = {}
        try:
            alone, subject = self._alone(job, prepared := compiling.result(self.run.left()), failed)
            if prepared.fixed and not failed:
                self._against_fixed(job, subject.whole, prepared.fixed)
        except TimeoutError:
            raise
        except Exception as error:  # whatever goes wrong costs this row alone
            yield Measurement(job.name, failed_families=failed, error=text_of(error))
            return
        if job.table == PORTABLE_TABLE:  # cuDNN's work is that of the row in `layers`
            twin = next((row for row in self.run.results["layers"] if row["name"] == job.name), {})
            yield replace(alone, cudnn_us=twin.get("cudnn_us"), bare_us=twin.get("bare_us"))
        elif self.pytorch and not job.fixed and job.kind != QUANTIZED:
            yield replace(alone, error=NOT_RUN)
            compiled = job.table == "networks" and self.run.options.torch_compile
            ways = bench.EAGER + ("compiled",) * compiled
            yield bench.beside_pytorch(alone, subject, self.calling(10 if compiled else _patience(job)), ways)
        else:
            yield alone

    def time_calls(self) -> None:
        if (
            self.pytorch
            and self.run.wants("call_us_with_driver")
            and not self.run.results["call_us_with_driver"]
        ):
            with doing_without("the time of a call"):
                self.run.results.put("call_us_with_driver", self.calling(2)(call_overhead.on_gpu))

    def without(self, job: Job, subject: Subject, failed: dict[str, str]) -> Subject:
        """Compiled again if it has a kernel that is left out, or that `failed`. That gains the cause."""
        left_out = self.run.results.left_out | failed
        if distrusted := among(kernels_in(subject.net.compilation), left_out):
            failed |= {family: left_out[family] for family in distrusted}
            return bench.prepare(unvetted(job.spec, job.arch, left_out))
        return subject

    def _alone(self, job: Job, prepared: Prepared, failed: dict[str, str]) -> tuple[Measurement, Subject]:
        """A family that fails gives way to the next, and `failed` says why."""
        subject, call, checked = prepared.subject, self.calling(_patience(job)), []
        if prepared.small:
            call(bench.against_the_oracle, prepared.small)
            checked.append("direct against the oracle, at a small size")
        while True:
            subject = self.without(job, subject, failed)
            try:
                row = bench.measure(subject, self.ceilings, call, with_direct=job.table == "layers")
                return replace(row, checked=row.checked + checked, failed_families=failed), subject
            except FamilyFailure as failure:
                if failure.family not in REPLACEABLE:
                    raise
                failed[failure.family] = str(failure.cause)
                if isinstance(failure.cause, KernelFault):
                    self.run.leave_out([failure.family], f"{job.name}: {failure.cause}")

    def _against_fixed(self, job: Job, named: Trial, fixed: Trial) -> None:
        named_us, fixed_us = self.calling(_patience(job))(final, self.run.gpu.ordinal, [named, fixed])
        times = {"named_us": named_us, "fixed_us": fixed_us, "ratio": named_us / fixed_us}
        self.run.results.add("named_over_fixed", {job.name: times})

    def calling(self, patience: float) -> bench.Call:
        return partial(self.run.call, self.worker, patience * self.run.options.row_seconds)


def _patience(job: Job) -> float:
    return 3 if job.kind in ("network", QUANTIZED) else 1
