"""Plant edits in each sample's generated folder, and see whether `check` fails those that change a result.

python -m benchmarks.planted_edits [--each N] [--seed S] [SAMPLE ...]

Whether an edit changes a result is decided with no oracle and none of `check`'s inputs: the edited kernels
and the original ones run side by side in the emulator.
"""

import argparse
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import convgen
from benchmarks.edit_rules import RULES, Edit, edits_of
from benchmarks.families import SAMPLES
from benchmarks.sample import Sample, conv
from convgen.checkpoint import pack_weights
from convgen.emulator import scheduler
from convgen.export.folder import write_folder
from convgen.frontends.spec.build import build_spec
from convgen.ir.dtypes import Array
from convgen.net.net import Net
from convgen.nvrtc import compile_cuda
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor

MOST_MULTIPLY_ADDS = 10**8  # a larger sample is skipped
ENDLESS = 300_000  # instructions; the emulator's own limit takes minutes to reach
# The samples have few activations, so a small layer takes each of these in turn.
BARE = conv("direct", 8, 1)
EPILOGUES = [
    Sample(name, [1, 8, 6], [{**BARE, "activation": name}])
    for name in ("relu6", "leaky_relu", "sigmoid", "gelu", "hardswish", "hardsigmoid", "elu", "softplus")
]

SAME, ROUNDING, CHANGED, FAULTED = "same", "within rounding", "changed", "faulted"


class Trial(NamedTuple):
    batch: int
    sm_count: int
    numbers: str
    scale: float = 1.0


TRIALS = [
    Trial(1, 16, "uniform"),
    Trial(3, 2, "uniform", 3),
    Trial(2, 1, "uniform", 40),
    Trial(2, 4, "uniform", 5000),
    Trial(2, 3, "uniform", 0.002),
    Trial(2, 4, "negative", 300),
    Trial(3, 5, "positive"),
    Trial(4, 1, "whole"),
    Trial(2, 4, "with NaNs"),
    Trial(2, 4, "with infinities"),
    Trial(7, 1, "uniform"),
    Trial(12, 3, "uniform", 2),
]


class Outcome(NamedTuple):
    sample: str
    family: str
    edit: Edit
    effect: str
    failure: str | None  # as `check` gives it


def outputs(net: Net, trial: Trial) -> dict[str, Array]:
    graph, random = net.spec.graph, np.random.default_rng(TRIALS.index(trial) + 1000)
    weights = {
        key: random.uniform(*weight.numbers, weight.shape) for key, weight in graph.stored_weights.items()
    }
    inputs = {}
    for node in graph.inputs:
        x = random.uniform(-1, 1, (trial.batch, *node.shape[1:])) * trial.scale
        inputs[node.name] = {
            "uniform": x,
            "negative": -abs(x),
            "positive": abs(x),
            "whole": np.round(2 * x),
            "with NaNs": np.where(random.random(x.shape) < 6 / x.size, np.nan, x),
            "with infinities": np.where(random.random(x.shape) < 6 / x.size, x * np.inf, x),
        }[trial.numbers]
    device = EmulatedDevice(trial.sm_count)
    return Executor(net.program, net.binary, pack_weights(net.program, weights), device).run_host(inputs)


def difference(original: Array, edited: Array) -> str:
    """Another order of summing moves a result by a step or two, or by a little of a typical result."""
    a, b = original.astype(np.float64), edited.astype(np.float64)
    if np.array_equal(a, b, equal_nan=True):
        return SAME
    step = 0 if original.dtype.kind in "biu" else float(ml_dtypes.finfo(original.dtype).eps)
    typical = np.abs(a[np.isfinite(a)]).mean()
    return ROUNDING if np.allclose(b, a, 2 * step, 1e-5 * typical, equal_nan=True) else CHANGED


def ptx_of(net: Net) -> str:
    return compile_cuda(net.source, net.program.arch, f"{net.name}.cu").ptx


def drawn(sample: Sample, net: Net, random: Random) -> list[Edit]:
    """All of a sample's edits, shuffled, with the kinds taking turns."""
    edits = list(edits_of(net.source, ptx_of(net)))
    if sample in EPILOGUES:  # only in the lines that the activation adds
        bare = {**sample.spec, "layers": [BARE]}
        usual, lines = (
            set(convgen.compile(bare, device="emulator").source.split("\n")),
            net.source.split("\n"),
        )
        edits = [edit for edit in edits if lines[edit.line] not in usual]
    random.shuffle(edits)
    by_kind = [
        [edit for edit in edits if edit.kind == kind] for kind in random.sample(list(RULES), len(RULES))
    ]
    return [edit for turn in zip_longest(*by_kind) for edit in turn if edit]


def outcomes(sample: Sample, each: int, seed: int) -> Iterator[Outcome]:
    """An edit that is refused, or that leaves the PTX as it was, does not count."""
    original = Net(sample.lowered(), "emulator", None)
    before = cache(lambda trial: outputs(original, trial))

    def effect(edited: Net) -> str:
        effects = set()
        for trial in TRIALS:
            try:
                after = outputs(edited, trial)
            except convgen.KernelFault:
                return FAULTED
            effects |= {difference(y, after[name]) for name, y in before(trial).items()}
            if CHANGED in effects:
                return CHANGED
        return ROUNDING if ROUNDING in effects else SAME

    assert (report := original.check()), f"{sample.name}, unedited: {report.verdict}"
    family = "activations" if sample in EPILOGUES else family_of(original)
    with tempfile.TemporaryDirectory() as parent:
        folder = write_folder(Path(parent), original.spec.tables, original.program, original.source, None)
        for edit in drawn(sample, original, Random(f"{seed} {sample.name}")):
            (folder / f"{original.name}.cu").write_text(edit.applied(original.source))
            try:
                edited = convgen.load(folder, device="emulator")
            except (convgen.CompileError, convgen.SpecError):
                continue
            if instructions(edited) != instructions(original):
                failure = edited.check().first_failure
                yield Outcome(sample.name, family, edit, effect(edited), failure and failure.detail)
                if not (each := each - 1):
                    return


def family_of(net: Net) -> str:
    """That of the last group that is no copy, if there is one."""
    return max(reversed(net.program.groups), key=lambda group: bool(group.layers)).family


def instructions(net: Net) -> list[str]:
    return [line for line in ptx_of(net).split("\n") if not line.lstrip().startswith((".loc", ".file", "//"))]


def is_small(sample: Sample) -> bool:
    graph = build_spec(sample.spec).graph
    return sum(map(graph.multiply_adds, graph)) <= MOST_MULTIPLY_ADDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*")
    parser.add_argument("--each", type=int, default=5, help="edits for each sample")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in filter(is_small, SAMPLES + EPILOGUES):
        if sample.name in arguments.samples or not arguments.samples:
            for outcome in outcomes(sample, arguments.each, arguments.seed):
                harmful, failed = outcome.effect in (CHANGED, FAULTED), outcome.failure is not None
                probed = failed and outcome.failure.startswith("alone")
                counts = {
                    "edits": 1,
                    outcome.effect: 1,
                    "failed": harmful and failed,
                    "missed": harmful and not failed,
                }
                counts |= {"only by a probe": harmful and probed, "others failed": failed and not harmful}
                for row in (outcome.family, "all"):
                    tally[row].update({column: int(count) for column, count in counts.items()})
                if harmful != failed:
                    edit, found = outcome.edit, outcome.failure or "MISSED"
                    print(
                        f"{sample.name}:{edit.line + 1}: {edit.text.strip()}\n  {outcome.effect}; {found}",
                        flush=True,
                    )
    columns = [
        "edits",
        CHANGED,
        FAULTED,
        "failed",
        "only by a probe",
        "missed",
        SAME,
        ROUNDING,
        "others failed",
    ]
    print("\n| family | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
    for family in sorted(tally, key=lambda family: family == "all"):
        print(f"| {family} | " + " | ".join(str(tally[family][column]) for column in columns) + " |")
    raise SystemExit(bool(tally["all"]["missed"]))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,  # so that the edits do not crowd the user's cache
        mock.patch.dict(os.environ, CONVGEN_CACHE_DIR=scratch),
        mock.patch.object(scheduler, "MAX_STEPS", ENDLESS),
    ):
        main()
