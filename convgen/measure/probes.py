"""Kernels that belong to no net: those of templates/probes/, which look at a GPU or at its results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from convgen.emit.render import render
from convgen.ir.size import Size
from convgen.program.records import Launch, persistent_grid
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.fitting import native_binary, target_for
from convgen.runtime.gpu.steps import KernelStep
from convgen.runtime.gpu.timing import Work

THREADS = 256
BLOCKS_PER_SM = 8


@contextmanager
def probe(gpu: Gpu, name: str, items: int, parameters: Sequence[bytes], **values: object) -> Iterator[Work]:
    """A launch whose threads share so many items. It must have ended before the block does."""
    grid = persistent_grid(Size.of(items).tiles(THREADS), BLOCKS_PER_SM)
    launch = Launch(name, grid, THREADS, 0, (), overlaps=False)
    source = render(f"probes/{name}.cu.j2", target=target_for(gpu), **values)
    module = gpu.load(native_binary(gpu, source, f"{name}.cu"))
    try:
        with gpu.current():
            step = KernelStep.given(
                gpu.function(module, launch), launch, grid(sm_count=gpu.sm_count), parameters
            )
            yield partial(step.enqueue, gpu.stream)
    finally:
        gpu.unload(module)
