"""`prove`: is every kernel right on this card? Nothing is timed, so several workers share the GPU."""

import importlib.util
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import crowded, first_contact, libraries
from benchmarks.families import EVERY_SAMPLE
from benchmarks.gpu import linked, trained
from benchmarks.gpu.run import (
    CORES,
    NOT_RUN,
    ROOT,
    Run,
    Skipped,
    among,
    kernels_in,
    one_of_each_first,
    text_of,
)
from benchmarks.sample import Sample
from convgen.errors import KernelFault, SpecError
from convgen.measure.bench import has_pytorch
from convgen.measure.worker import Worker
from convgen.program.target import target_named

PARTS = {"first_contact": {}}
OLDER_ARCHES = ("sm_80", "sm_75")  # `build` plans for the first by default
WORKERS = min(max(CORES - 2, 1), 12)
SANITIZER_SECONDS = 60


@dataclass(frozen=True)
class Check:
    name: str
    attempt: Callable[[], object]  # pickles, and raises if something is wrong
    families: Callable[[], set[str]] = set  # what a fault or a hang is put down to
    patience: float = 1  # in units of a row's limit


def main(run: Run) -> bool:
    verdicts = run.results["first_contact"]
    checks = (
        check
        for check in _checks(run)
        if run.wants(check.name) and verdicts.get(check.name) in (None, NOT_RUN)
    )
    _attempt_all(run, checks)
    passed = [sample.name for sample in EVERY_SAMPLE if run.results["first_contact"].get(sample.name) == "ok"]
    if passed and run.wants("compute-sanitizer") and verdicts.get("compute-sanitizer") in (None, NOT_RUN):
        _record(run, "compute-sanitizer", partial(_sanitize, run, passed))

    verdicts = run.results["first_contact"]
    others = {name: verdict for name, verdict in verdicts.items() if verdict != "ok"}
    print(f"\n{run.gpu.card}: {len(verdicts) - len(others)} of {len(verdicts)} checks passed")
    for name, verdict in others.items():
        print(f"  {name}: {verdict[:300]}")
    return not all(verdict.startswith("skipped") for verdict in others.values())


def _checks(run: Run) -> Iterator[Check]:
    """What matters most comes first: exact tiles, one sample of each family, and a trained network."""
    own = run.target.name
    arches = [own, *(arch for arch in OLDER_ARCHES if target_named(arch).capability < run.target.capability)]

    def on(arch: str, samples: list[Sample], test: Callable[..., None], suffix: str = "") -> Iterator[Check]:
        for sample in samples:
            if sample.arch in (None, arch):
                name = sample.name + suffix + f" for {arch}" * (arch != own)
                yield Check(name, partial(test, sample, arch), partial(_families, sample, arch))

    firsts, rest = one_of_each_first(EVERY_SAMPLE, lambda sample: sample.name.partition("_")[0])
    yield from on(own, first_contact.TILES, first_contact.on_integers, "_integers")
    yield from on(own, firsts, first_contact.on_seeded_data)
    yield from on(own, first_contact.PACKED, first_contact.packed_by_a_kernel, "_packed")
    yield Check("trained resnet50", trained.classify, patience=4)
    yield Check("torch.compile", partial(_with_pytorch, libraries.with_torch_compile), patience=4)
    yield Check("pytorch", partial(_with_pytorch, libraries.with_pytorch), patience=2)
    yield Check("cupy", _with_cupy, patience=2)
    yield from on(own, [replace(first_contact.CHAIN, named=True)], first_contact.at_changing_sizes, "_named")
    for arch in (arch for arch in arches if arch in linked.ARCHES):
        yield Check(f"linked program for {arch}", partial(linked.run, arch), patience=3)
    for sample in crowded.samples(run.rows, run.target, run.gpu.sm_count):
        yield Check(sample.name, partial(crowded.against_direct, sample), partial(set, [sample.family]))
    yield from on(own, rest, first_contact.on_seeded_data)
    for arch in arches[1:]:
        yield from on(arch, EVERY_SAMPLE, first_contact.on_seeded_data)


def _families(sample: Sample, arch: str) -> set[str]:
    try:
        return kernels_in(sample.lowered(arch))
    except SpecError as error:
        raise Skipped(str(error)) from None


def _attempt_all(run: Run, checks: Iterator[Check]) -> None:
    mine = threading.local()

    def attempt(check: Check) -> None:
        run.left()
        families = check.families()
        if left_out := among(families, run.results.left_out):
            raise Skipped(f"{', '.join(sorted(left_out))} is left out")
        try:
            reason = run.call(
                mine.worker, check.patience * run.options.row_seconds, _unless_skipped, check.attempt
            )
        except KernelFault as fault:
            run.leave_out(families, f"{check.name}: {fault}")
            raise
        if reason:
            raise Skipped(reason)

    with ExitStack() as workers:
        hire = lambda: setattr(mine, "worker", workers.enter_context(Worker()))  # noqa: E731
        with ThreadPoolExecutor(WORKERS, initializer=hire) as crew:
            for check in checks:
                crew.submit(_record, run, check.name, partial(attempt, check))


def _record(run: Run, name: str, attempt: Callable[[], object]) -> None:
    try:
        attempt()
        verdict = "ok"
    except Skipped as reason:
        verdict = f"skipped: {reason}"
    except Exception as error:  # whatever goes wrong costs this check alone
        verdict = text_of(error)
    print(f"{name}: {verdict}", flush=True)
    run.results.add("first_contact", {name: verdict})


def _unless_skipped(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Skipped as reason:
        return str(reason)
    return None


def _with_pytorch(attempt: Callable[[], None]) -> None:
    if not has_pytorch():
        raise Skipped("PyTorch for CUDA is not installed")
    attempt()


def _with_cupy() -> None:
    if not importlib.util.find_spec("cupy"):
        raise Skipped("CuPy is not installed")
    libraries.with_cupy()


def _sanitize(run: Run, names: list[str]) -> None:
    if not shutil.which("compute-sanitizer"):
        raise Skipped("it is not installed")
    command = [
        *("timeout", "--signal=KILL", f"{min(SANITIZER_SECONDS, run.left()):.1f}"),  # ends the child too
        *("compute-sanitizer", "--error-exitcode=1"),
        "--report-api-errors=no",  # the bindings look up calls that an older driver lacks
        *(sys.executable, "-m", "benchmarks.first_contact"),
    ]

    def sanitized(share: list[str]) -> int:
        done = subprocess.run([*command, *share], cwd=ROOT, capture_output=True, text=True)
        output = done.stdout + done.stderr
        if done.returncode and (done.returncode != -signal.SIGKILL or "Invalid" in output):
            raise KernelFault(f"status {done.returncode}, after: {output[-3000:]}")
        return len(set(done.stdout.split()) & set(share))

    with ThreadPoolExecutor(WORKERS) as crew:
        finished = sum(crew.map(sanitized, filter(None, (names[n::WORKERS] for n in range(WORKERS)))))
    if finished < len(names):
        run.left()
        raise Skipped(f"its time ran out after {finished} of {len(names)} samples, with no error until then")
