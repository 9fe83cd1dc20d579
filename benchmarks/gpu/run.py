"""What the commands share: the card, the deadline, the rows and the result file."""

import argparse
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from benchmarks.first_contact import DEVICE
from benchmarks.gpu.results import ROOT, Results
from benchmarks.layers import rows
from convgen.compiler.lowering.choice import fused_kernels, kernels_for
from convgen.compiler.lowering.lower import Compilation
from convgen.compiler.tuning.key import TUNED_OPS
from convgen.errors import Error, KernelFault
from convgen.kernels.conv.direct import Direct
from convgen.kernels.registry import FAMILIES
from convgen.measure.worker import Worker
from convgen.runtime.gpu.fitting import target_for
from convgen.runtime.selection import require_gpu

CARRIED = ROOT / ".whl"  # what `prepare` makes for a machine with no network
CORES = len(os.sched_getaffinity(0))
NOT_RUN = "the run's time was spent"
# Other kernels can take the place of each of these.
REPLACEABLE = {
    family.name for family in FAMILIES if set(family.ops) <= set(TUNED_OPS) and not family.stands_in
} - {Direct.name} | {fused_kernels(family.name) for family in FAMILIES if family.fuses}

Item = TypeVar("Item")


class Skipped(Exception):
    """A check cannot be made here, for the reason given."""


class Run:
    def __init__(self, options: argparse.Namespace, parts: Mapping[str, Any]) -> None:
        self.options = options
        self.deadline = time.monotonic() + 60 * options.minutes
        self.gpu = require_gpu(DEVICE, "gpu.sh")
        self.target = target_for(self.gpu)
        self.rows = rows(options.layers)
        self.results = Results(
            options.output, self.gpu.card, options.command, parts, options.commit, options.again
        )

    def wants(self, *names: str) -> bool:
        return any(text in name for text in self.options.only for name in names)

    def left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds

    def call(self, worker: Worker, seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
        """Work that the run's end cuts short is a TimeoutError, and so is not taken for a hang."""
        try:
            return worker.call(min(seconds, self.left()), function, *arguments)
        except KernelFault:
            self.left()
            raise

    def leave_out(self, families: Iterable[str], cause: str) -> None:
        """One variant that hangs could otherwise spend the whole run."""
        for family in REPLACEABLE.intersection(families):
            self.results.leave_out(family, cause)


def kernels_in(compilation: Compilation) -> set[str]:
    """What a fault or a hang in it is put down to."""
    groups = zip(compilation.program.groups, compilation.tasks, strict=True)
    return {kernels_for(group.family, task) for group, task in groups}


def among(kernels: Collection[str], left_out: Iterable[str]) -> set[str]:
    """Those of `left_out` that rule out one of the kernels. A family takes its fused kernels along."""
    return {name for name in left_out if name in kernels or fused_kernels(name) in kernels}


def one_of_each_first(
    items: Iterable[Item], kind: Callable[[Item], Hashable]
) -> tuple[list[Item], list[Item]]:
    """The first item of each kind, and the rest."""
    firsts: dict[Hashable, Item] = {}
    rest = [item for item in items if firsts.setdefault(kind(item), item) is not item]
    return list(firsts.values()), rest


def text_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return NOT_RUN
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
