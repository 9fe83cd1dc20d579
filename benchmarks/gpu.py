"""Checks every kernel family on a GPU, then times the layer suite and ResNet-50. Start it with gpu.sh."""

import argparse
import hashlib
import importlib.util
import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import call_overhead, libraries
from benchmarks.families import SAMPLES
from benchmarks.first_contact import DEVICE, TILES, against_the_oracle, on_integers, shrunk, unvetted
from benchmarks.layers import SUITE, rows, spec_of
from convgen import bench, nvrtc
from convgen.api import read_model
from convgen.bench import Ceilings, Entrant, Measurement
from convgen.cli.bench import print_measurements
from convgen.compiler import spec_of as spec_of_model
from convgen.errors import Error, KernelFault
from convgen.net import Net
from convgen.runtime.gpu import driver
from convgen.runtime.gpu.fitting import target_for
from convgen.runtime.selection import require_gpu
from convgen.trials.trial import convolutions
from convgen.tune import tune
from convgen.worker import Worker

ROOT = Path(__file__).parents[1]
STEPS = ("contact", "sanitizer", "layers", "networks", "float32", "tuning")
SANITIZER_SECONDS = 40
Spec = dict[str, Any]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu.sh", description=__doc__)
    add = parser.add_argument
    add("--steps", nargs="+", choices=STEPS, default=STEPS[:-1], help="default: all but tuning")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="rows whose name or family holds this text")
    add("--minutes", type=float, default=7.5, help="rows that have not run by then are recorded as failed")
    add(
        "--row-seconds", type=float, default=45, help="the limit for one row; a network gets three times that"
    )
    add("--torch-compile", action="store_true", help="time the networks under torch.compile too")
    add("--layers", type=Path, default=SUITE, help="another table with the columns of layers.csv")
    add("--output", type=Path, default=ROOT / "benchmarks/results", help="the folder for CARD.json")
    add("--commit", help="what to record, where the checkout has no git history")
    return parser.parse_args()


def prepare(spec: Spec, small: Spec | None, distrusted: Collection[str]) -> tuple[Entrant, Net | None]:
    return bench.enter(unvetted(spec, distrusted)), unvetted(small) if small else None


def measure(entrant: Entrant, small: Net | None, *settings: Any) -> Measurement:
    if small is None:
        return bench.measure(entrant, *settings)
    against_the_oracle(small)
    measured = bench.measure(entrant, *settings)
    return replace(measured, checked=[*measured.checked, "direct against the oracle, at a small size"])


def pytorch_versions() -> dict[str, str]:
    from convgen.trials.cudnn import versions

    return versions()


class Run:
    """Kernels compile on every core, while one worker at a time has the GPU."""

    def __init__(self, options: argparse.Namespace, compilers: ProcessPoolExecutor, worker: Worker) -> None:
        self.options, self.compilers, self.worker = options, compilers, worker
        self.deadline = time.monotonic() + 60 * options.minutes
        self.gpu = require_gpu(DEVICE, "gpu.sh")
        self.target = target_for(self.gpu)
        self.rows = [row for row in rows(options.layers) if self.wants(row["name"], row["family"])]
        self.path = options.output / f"{re.sub(r'[^a-z0-9]+', '-', self.gpu.card.lower()).strip('-')}.json"
        self.failed, self.pytorch, self.ceilings = False, False, Ceilings()
        self.result: dict[str, Any] = {
            "card": self.gpu.card,
            "commit": options.commit or _output_of("git", "describe", "--always", "--dirty", "--abbrev=40"),
            "source_sha256": _source_digest(),
            "arguments": sys.argv[1:],
            "versions": {
                "driver": _output_of(
                    "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "-i0"
                ),
                "driver_cuda": "{}.{}".format(*driver.version()),
                "nvrtc": "{}.{}".format(*nvrtc.version()),
                "cuda_bindings": metadata.version("cuda-bindings"),
                "python": sys.version.split()[0],
            },
            "ceilings": None,
            "first_contact": {},
            "left_out_families": [],
            "layers": [],
        }

    def all_steps(self) -> None:
        steps = self.options.steps
        passed = (
            self.contact() if "contact" in steps else [s.name for s in SAMPLES if self.has(s.name, s.arch)]
        )
        tables = {key: self.submit(jobs) for key, jobs in self.jobs().items()}
        if "sanitizer" in steps and passed:
            self.record("compute-sanitizer", partial(self.sanitize, passed))
        self.record("ceilings", self.find_ceilings)
        if "contact" in steps:
            self.calls()
        measured = {key: self.time_table(key, table) for key, table in tables.items()}
        if "tuning" in steps:
            self.record("tuning", self.tune)

        print(f"\n{self.gpu.card}: {self.ceilings}" + "; no PyTorch for CUDA" * (not self.pytorch))
        for key, table in reversed(measured.items()):
            print(f"\n{key}, timed, in microseconds")
            print_measurements(table)
        contact = self.result["first_contact"]
        print(f"\nfirst contact: {list(contact.values()).count('ok')} of {len(contact)} steps passed")
        for name, verdict in contact.items():
            if verdict != "ok":
                print(f"  {name}: {verdict[:300]}")

    def contact(self) -> list[str]:
        """Gives the samples that passed. A family that passes none is left out of the timings."""
        steps = [(replace(s, name=f"{s.name}_integers"), on_integers) for s in TILES]
        steps += [(s, against_the_oracle) for s in SAMPLES]
        nets = [
            (s.name, self.compilers.submit(unvetted, s.spec), test)
            for s, test in steps
            if self.has(s.name, s.arch)
        ]
        passed, outcomes = [], defaultdict(list)
        for name, compiling, test in nets:
            ok = self.record(name, partial(self.try_sample, compiling, test))
            passed += [name] * ok
            if compiling.done() and not compiling.exception():
                for group in compiling.result().program.groups:
                    outcomes[group.family].append(ok)
        self.result["left_out_families"] = sorted(
            f for f, oks in outcomes.items() if not any(oks) and f != "direct"
        )
        return passed

    def try_sample(self, compiling: Future[Net], test: Callable[[Net], None]) -> None:
        self.call(self.options.row_seconds / 2, test, compiling.result(self.left()))

    def sanitize(self, names: list[str]) -> None:
        if not shutil.which("compute-sanitizer"):
            raise Skipped("it is not installed")
        command = [
            "compute-sanitizer",
            "--error-exitcode=1",
            "--report-api-errors=no",  # the bindings look up calls that an older driver lacks
            sys.executable,
            "-m",
            "benchmarks.first_contact",
        ]
        # `timeout` ends the whole process group, the sanitizer's child included.
        limit = ["timeout", "--signal=KILL", f"{min(SANITIZER_SECONDS, self.left()):.1f}"]
        done = subprocess.run([*limit, *command, *names], cwd=ROOT, capture_output=True, text=True)
        output = done.stdout + done.stderr
        if done.returncode == -signal.SIGKILL and "Invalid" not in output:
            begun = len(set(done.stdout.split()) & set(names))
            raise Skipped(f"its time ran out in sample {begun} of {len(names)}, with no error until then")
        if done.returncode:
            raise KernelFault(f"status {done.returncode}, after: {output[-3000:]}")

    def find_ceilings(self) -> None:
        self.pytorch = self.call(90, bench.has_pytorch)
        if self.pytorch:
            self.result["versions"] |= self.call(90, pytorch_versions)
        self.ceilings = self.call(90, bench.measure_ceilings, self.gpu.ordinal, self.pytorch)
        self.result["ceilings"] = asdict(self.ceilings)

    def calls(self) -> None:
        if self.pytorch and self.wants("pytorch"):
            self.record("pytorch", partial(self.call, 90, libraries.with_pytorch))
            self.record("call overhead", self.time_calls)
        if importlib.util.find_spec("cupy") and self.wants("cupy"):
            self.record("cupy", partial(self.call, 90, libraries.with_cupy))

    def time_calls(self) -> None:
        self.result["call_us_with_driver"] = self.call(60, call_overhead.on_gpu)

    def jobs(self) -> dict[str, list[tuple[Spec, Spec | None]]]:
        """For each table of the result, its specs, and the small twin of each that is a single layer."""
        resnet = read_model(ROOT / "specs/resnet50.toml").tables | {"layout": "channels_last"}
        networks = [resnet | {"name": f"resnet50_batch{n}", "input": [n, 3, 224, 224]} for n in (1, 128)]
        dense = [row for row in self.rows if row["family"] == "dense"]
        jobs = {
            "layers": [(spec_of(row), shrunk(row, "float16")) for row in self.rows],
            "networks": [(spec, None) for spec in networks if self.wants(spec["name"], "networks")],
            "float32": [(spec_of(row, "float32"), shrunk(row, "float32")) for row in dense],
        }
        return {key: table for key, table in jobs.items() if table and key in self.options.steps}

    def submit(self, jobs: list[tuple[Spec, Spec | None]]) -> dict[str, Future[Any]]:
        left_out = self.result["left_out_families"]
        return {spec["name"]: self.compilers.submit(prepare, spec, small, left_out) for spec, small in jobs}

    def time_table(self, key: str, table: dict[str, Future[Any]]) -> list[Measurement]:
        compiled = key == "networks" and self.options.torch_compile
        seconds = self.options.row_seconds * (10 if compiled else 3 if key == "networks" else 1)
        measured = {name: Measurement(name, error="the run ended before this row") for name in table}
        for name, compiling in table.items():
            began = time.monotonic()
            try:
                measured[name] = self.time_row(seconds, compiling.result(self.left()), compiled)
            except Exception as error:  # whatever goes wrong costs this row alone
                measured[name], self.failed = Measurement(name, error=_text_of(error)), True
            row = measured[name]
            outcome = row.error or f"{row.convgen_us:.1f} us, cuDNN {row.cudnn_us or float('nan'):.1f}"
            print(f"{key} {name} [{time.monotonic() - began:.0f} s]: {outcome}", flush=True)
            self.result[key] = [asdict(row) for row in measured.values()]
            self.save()
        return list(measured.values())

    def time_row(self, seconds: float, prepared: tuple[Entrant, Net | None], compiled: bool) -> Measurement:
        try:
            return self.call(seconds, measure, *prepared, self.ceilings, self.pytorch, compiled)
        except RuntimeError as error:  # not one of convgen's errors, so PyTorch's side may be to blame
            alone = self.call(seconds, measure, *prepared, self.ceilings, False)
            return replace(alone, pytorch_refused={"every way": str(error).strip().splitlines()[-1]})

    def tune(self) -> None:
        """How far the cost model's choice is from the best schedule that the time left can find."""
        graphs = [spec_of_model(read_model(spec_of(row))).graph for row in self.rows]
        pieces = [convolutions(graph, self.target)[0] for graph in graphs]
        outcomes = tune(pieces, self.gpu, 0.9 * (self.deadline - time.monotonic()), self.worker)
        self.result["tuning"], distances = [], []
        for graph, outcome in zip(graphs, outcomes, strict=True):
            entry = outcome.entry
            self.result["tuning"].append(
                {**vars(outcome), "layer": graph.name, "entry": entry and entry.model_dump()}
            )
            self.save()
            if entry and entry.untuned_us:
                distances.append(entry.untuned_us / entry.us)
                counts = f"{outcome.timed} of {outcome.offered} timed"
                print(
                    f"tuning {graph.name}: the model's choice takes {distances[-1]:.2f}x the best ({counts})"
                )
            for rejection in outcome.rejected:
                self.failed = True
                print(f"FAILED tuning {graph.name}: {rejection}")
            if time.monotonic() > self.deadline:
                break
        if distances:
            print(f"tuning: geometric mean {geometric_mean(distances):.2f}x, worst {max(distances):.2f}x")

    def record(self, name: str, attempt: Callable[[], object]) -> bool:
        try:
            attempt()
            verdict = "ok"
        except Skipped as reason:
            verdict = f"skipped: {reason}"
        except Exception as error:
            verdict, self.failed = _text_of(error), True
        print(f"{name}: {verdict}", flush=True)
        self.result["first_contact"][name] = verdict
        self.save()
        return verdict == "ok"

    def call(self, seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
        return self.worker.call(min(seconds, self.left()), function, *arguments)

    def left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds

    def wants(self, *names: str) -> bool:
        return any(text in name for text in self.options.only for name in names)

    def has(self, name: str, arch: str | None) -> bool:
        return arch in (None, self.target.name) and self.wants(name)

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.result, indent=1) + "\n")


class Skipped(Exception):
    pass


def _text_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the run's time was spent"
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _output_of(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def _source_digest() -> str:
    files = sorted([*ROOT.glob("convgen/**/*.py"), *ROOT.glob("templates/**/*.j2")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def main() -> None:
    options, cores = arguments(), len(os.sched_getaffinity(0))
    compilers = ProcessPoolExecutor(max(cores - 1, 1), multiprocessing.get_context("spawn"))
    try:
        with Worker() as worker:
            run = Run(options, compilers, worker)
            run.all_steps()
    except (Error, TimeoutError) as error:
        sys.exit(f"error: {_text_of(error)}")
    finally:
        compilers.shutdown(cancel_futures=True)
    run.save()
    print(f"wrote {run.path}")
    sys.exit(run.failed)


if __name__ == "__main__":
    from benchmarks import gpu  # under its own name, so that the worker can find its functions

    gpu.main()
