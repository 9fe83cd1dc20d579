"""The counts that `explain` reports, against the emulator's."""

from itertools import product

import numpy as np
import pytest

from benchmarks.families import SAMPLES
from convgen.check import seeded_inputs
from convgen.compiler.tuning import Tuning
from convgen.emulator.counters import SECTOR
from convgen.emulator.traffic import TrafficLog
from convgen.explain.report import explain
from convgen.ir.window import Window
from convgen.kernels.core.traffic import cells_under, taps_inside
from convgen.nvrtc import compile_cuda
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor
from tests.support import lowered

QUICK = ("gemm_merged", "wgmma_im2col", "depthwise_strided", "causal_last", "elementwise", "max_pool")
# Which cells these read depends on the values, or on a last window that does not fit.
READ_IN_PART = ("nms", "pool")


@pytest.fixture
def touched(monkeypatch):
    """The distinct bytes of each launch so far."""
    accesses, note = {}, TrafficLog.note

    def noting(log, addresses, size, ids, written):
        accesses.setdefault(log, {}).setdefault(size, set()).update(addresses.tolist())
        note(log, addresses, size, ids, written)

    monkeypatch.setattr(TrafficLog, "note", noting)
    return lambda: [
        len({start + byte for size, starts in launch.items() for start in starts for byte in range(size)})
        for launch in accesses.values()
    ]


@pytest.mark.parametrize(
    "sample", [pytest.param(s, id=s.name, marks=() if s.name in QUICK else pytest.mark.slow) for s in SAMPLES]
)
def test_counted_bytes_are_those_that_the_kernels_move(sample, touched):
    result = lowered(sample.spec, sample.arch or "sm_80")
    program, binary = result.program, compile_cuda(result.device_code, result.program.arch)
    device = EmulatedDevice(result.tasks[0].target.sm_count, sample=range)
    executor = Executor(program, binary, np.zeros(program.weights_bytes, np.uint8), device)
    executor.run_host(seeded_inputs(result.spec.graph, None))

    launches = iter(zip(device.counters, touched(), strict=True))
    for group in explain(result, binary, Tuning()).groups:
        counters, distinct = zip(*(next(launches) for _ in group.kernels), strict=True)
        slack = 1.6 if group.family in READ_IN_PART else 1.15  # packed weights may end in padding
        assert 0.99 * sum(distinct) <= group.tensor_bytes <= slack * sum(distinct), group.family
        # L1 can save a block its own repeats, and no more.
        by_block = sum(block.bytes_read + block.bytes_written for each in counters for block in each.traffic)
        asked = SECTOR * sum(each.sectors_read + each.sectors_written for each in counters)
        assert 0.85 * by_block <= group.l2_bytes <= 1.02 * asked, group.family
        if group.family in ("wgmma", "narrow"):
            assert group.l2_bytes >= 0.8 * asked
        elif "attention" in group.family:  # a block copies the samples' one tensor in each of three roles
            assert group.l2_bytes <= 3 * by_block
        elif group.family not in ("implicit_gemm", "im2col", "wgrad_gemm"):  # they copy a cell for each tap
            assert group.l2_bytes <= 1.6 * by_block, group.family


@pytest.mark.parametrize(("stride", "dilation", "before"), list(product((1, 3), (1, 4), (-1, 0, 9))))
def test_padding_is_not_counted(stride, dilation, before):
    window, size, outputs = Window((3,), (stride,), (dilation,), ((before, 0),)), 11, 12
    taps = [output * stride + tap * dilation - before for output in range(outputs) for tap in range(3)]
    assert taps_inside(window, (size,), (outputs,)) == sum(0 <= cell < size for cell in taps)
    for tile in (1, 4, 12):
        spans = (
            range(taps[3 * first], taps[3 * (first + tile) - 1] + 1) for first in range(0, outputs, tile)
        )
        inside = sum(0 <= cell < size for span in spans for cell in span)
        assert cells_under(window, (size,), (outputs,), (tile,)) == inside
