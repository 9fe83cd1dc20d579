"""A product starts on its weights before it waits for the kernel ahead, and on nothing else."""

import pytest

from benchmarks.deletions import objection
from benchmarks.families import EVERY_SAMPLE
from benchmarks.sass import disassemble
from convgen.nvrtc import compile_cuda

SAMPLES = {sample.name: sample for sample in EVERY_SAMPLE}
SLOW = ("direct", "causal_first", "separable_bottleneck", "reduce_excited")


@pytest.mark.parametrize(
    "name",
    [
        "banded_tiled",
        "causal_last",
        "separable_expansion",
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW),
    ],
)
def test_weights_are_asked_for_before_the_wait(name):
    lowered = SAMPLES[name].lowered("sm_90")
    binary = compile_cuda(lowered.device_code, "sm_90")
    kernels = [launch.kernel for group in lowered.program.groups for launch in group.launches]
    kernel = next((each for each in kernels if "_excite_" in each), kernels[0])
    opcodes = [instruction.opcode for instruction in disassemble(binary.cubin, kernel)]
    assert {"CCTL", "LDGSTS"}.intersection(opcodes[: opcodes.index("ACQBULK")])
    assert objection(lowered.spec.graph, lowered.program, binary) is None
