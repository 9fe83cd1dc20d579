"""The most that a card can do: the rates of its memory, its L2 and its matrix products."""

import struct
from dataclasses import dataclass

from convgen.ir.dtypes import DType
from convgen.measure.probes import probe
from convgen.runtime.gpu.device import Gpu, open_gpu
from convgen.runtime.gpu.driver import call, cuda
from convgen.runtime.gpu.timing import Contender, race

L2_LAPS = 32


@dataclass(frozen=True)
class Ceilings:
    """Measured on the card. Where one is None, the data sheet of the target's typical card stands in."""

    copy_gb_per_s: float | None = None
    l2_gb_per_s: float | None = None
    float16_tflops: float | None = None
    float32_tflops: float | None = None


def memory_rates(ordinal: int) -> Ceilings:
    gpu = open_gpu(ordinal)
    size = min(20 * gpu.l2_bytes, gpu.memory_bytes // 8)
    start = gpu.allocate(2 * size)
    try:
        copy = Contender(lambda: call(cuda.cuMemcpyDtoDAsync, start + size, start, size, gpu.stream))
        return Ceilings(2 * size / race(gpu, {"copy": copy})["copy"] / 1e3, _l2_gb_per_s(gpu, start))
    finally:
        gpu.free(start)


def with_matrix_rates(ordinal: int, memory: Ceilings) -> Ceilings:
    """By PyTorch's products."""
    from convgen.measure.cudnn import matrix_tflops

    rates = (matrix_tflops(open_gpu(ordinal), dtype) for dtype in (DType.FLOAT16, DType.FLOAT32))
    return Ceilings(memory.copy_gb_per_s, memory.l2_gb_per_s, *rates)


def _l2_gb_per_s(gpu: Gpu, buffer: int) -> float:
    chunks = gpu.l2_bytes // 3 // 16  # under half of it, since a large card keeps a line in both its halves
    gpu.zero(buffer, 16 * chunks)
    parameters = [struct.pack("<Q", buffer), struct.pack("<I", chunks), struct.pack("<I", L2_LAPS)]
    with probe(gpu, "reread", chunks, parameters) as enqueue:
        return 16 * chunks / race(gpu, {"reads": Contender(enqueue, L2_LAPS)})["reads"] / 1e3
