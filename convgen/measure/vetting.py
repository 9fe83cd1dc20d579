"""A net's first meeting with a GPU model and driver: each fast or fused kernel must agree with plain ones.

The emulator has checked the kernels, but it is not the hardware. The comparison runs in another process, so
that a kernel which hangs or faults costs the caller nothing, and its verdict is cached.
"""

import json
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod

from convgen import nvrtc
from convgen.base import cache
from convgen.compiler.lowering.choice import fused_kernels, kernels_for
from convgen.compiler.lowering.lower import Compilation
from convgen.compiler.lowering.piece import Piece
from convgen.errors import DeviceError, KernelFault
from convgen.measure.agreement import compare
from convgen.measure.trial import Trial, choice_in, comparable, plainest, reference_of, trial_of
from convgen.measure.worker import Worker
from convgen.runtime.gpu import driver
from convgen.runtime.gpu.device import Gpu, open_gpu

SECONDS = 60  # for one comparison
ELEMENTS = 2**24  # of a smaller batch's output: several tiles for every SM, and quick on `direct`


def vetted(lower: Callable[[frozenset[str]], Compilation], gpu: Gpu) -> tuple[Compilation, frozenset[str]]:
    """A compilation whose kernels passed, and the kernels that it does without. `lower` takes those."""
    distrusted: frozenset[str] = frozenset()
    while failures := _failures(compilation := lower(distrusted), gpu):
        for kernel, cause in failures.items():
            is_fused = any(kernel == fused_kernels(group.family) for group in compilation.program.groups)
            remedy = "its layers are taken apart" if is_fused else "the next family takes over"
            warnings.warn(
                f"{compilation.program.name}: the {kernel} kernel failed on {gpu.card}, so {remedy}; "
                f"please report this: {cause}",
                stacklevel=3,
            )
        distrusted |= failures.keys()
    return compilation, distrusted


def _failures(compilation: Compilation, gpu: Gpu) -> dict[str, str]:
    """The cause, for each of `kernels_for` that failed in the net."""
    try:
        return _remembered(gpu, compilation.source, lambda: _meet(compilation, gpu))
    except DeviceError as error:
        warnings.warn(
            f"{compilation.program.name}: its kernels were not compared with direct: {error}", stacklevel=4
        )
        return {}


def _meet(compilation: Compilation, gpu: Gpu) -> dict[str, str]:
    groups = {group.name: group for group in compilation.program.groups}
    pieces = [
        piece
        for piece in comparable(compilation.pieces)
        if piece.task.is_fused or groups[piece.name].family != plainest(piece.task).family.name
    ]

    def blamed(piece: Piece) -> str:
        return kernels_for(groups[piece.name].family, piece.task)

    def prepare(piece: Piece) -> tuple[Piece, Trial, Trial]:
        return piece, trial_of(piece, choice_in(groups[piece.name], piece), gpu), reference_of(piece, gpu)

    def verdict(piece: Piece, trial: Trial, reference: Trial) -> dict[str, str]:
        largest = max(prod(stage.output.shape[1:]) for stage in piece.task.typical.stages)
        batch = min(trial.batch, max(ELEMENTS // largest, 1))
        try:
            worker.call(SECONDS, wake, gpu.ordinal)
        except KernelFault as fault:  # no kernel has run, so this is no verdict
            raise DeviceError(f"a second process could not reach the GPU: {fault}") from None
        try:
            cause = worker.call(SECONDS, compare, gpu.ordinal, trial, reference, batch)
        except KernelFault as fault:
            cause = str(fault)
        return {blamed(piece): f"{piece.task.describe()[0]}: {cause}"} if cause else {}

    failures: dict[str, str] = {}
    with Worker() as worker, ThreadPoolExecutor(os.cpu_count()) as compilers:
        for piece, trial, reference in compilers.map(prepare, pieces):
            kernel = f"{list(trial.program.launches)}{trial.binary.ptx}"
            if blamed(piece) not in failures:  # each hang takes its time
                failures |= _remembered(gpu, kernel, partial(verdict, piece, trial, reference))
    return failures


def wake(ordinal: int) -> None:
    open_gpu(ordinal).wait()


def _remembered(gpu: Gpu, text: str, find: Callable[[], dict[str, str]]) -> dict[str, str]:
    key = cache.key_of("verdict", gpu.card, gpu.sm_count, driver.version(), nvrtc.version(), text)
    if (entry := cache.read(key)) is None:
        cache.write(key, entry := json.dumps(find()).encode())
    return dict(json.loads(entry))
