"""The GPU architectures that convgen plans for, each with the machine that the cost model takes it to be."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from convgen.errors import SpecError

# One SM. These vary little between architectures.
REGISTERS = 65_536
SCHEDULERS = 4  # each feeds a quarter of the multipliers, from its own warps
CLOCKS_PER_US = 1800
SHARED_BYTES_PER_CLOCK = 128
SPECIAL_FUNCTIONS_PER_CLOCK = 16
# About the most that mma.sync reaches on any card; the rest of a newer peak takes other instructions.
MMA_TFLOPS = 600
CALIBRATIONS = Path(__file__).with_name("calibration.json")  # benchmarks/calibrate.py writes it


@dataclass(frozen=True)
class Features:
    """What an architecture has beyond sm_75. Code asks for one of these, and never compares capabilities."""

    cp_async: bool = False  # copies from global to shared memory that pass the registers by
    mma_k16: bool = False  # the m16n8k16 shape, and m16n8k32 for int8
    bfloat16: bool = False  # conversions to it, and mma on it
    tfloat32: bool = False  # likewise
    float8: bool = False  # likewise
    paired_conversion: bool = False  # two floats to two 16-bit numbers, in one instruction
    nan_min_max: bool = False  # min.NaN and max.NaN
    reserved_shared_bytes: int = 0  # that the system keeps for each resident block
    dependent_launch: bool = False  # a kernel may start while the one before it still runs
    wgmma: bool = False  # with the TMA and setmaxnreg, which its kernels also use
    own_instruction_set: bool = False  # the "a" of sm_90a: its code runs on no later GPU, even as PTX


TURING = Features()
AMPERE = Features(
    cp_async=True,
    mma_k16=True,
    bfloat16=True,
    tfloat32=True,
    paired_conversion=True,
    nan_min_max=True,
    reserved_shared_bytes=1024,
)
ADA = replace(AMPERE, float8=True)
HOPPER = replace(ADA, dependent_launch=True, wgmma=True, own_instruction_set=True)
BLACKWELL = replace(ADA, dependent_launch=True)


@dataclass(frozen=True)
class Calibration:
    """What a data sheet does not say, fitted to timings."""

    launch_us: float
    round_trip_us: float  # to memory and back
    matrix_share: float  # of the data sheet's rate, that a kernel can keep up
    memory_share: float
    l2_speedup: float  # L2's rate, over the data sheet's for memory
    overlap: float  # units that work at once take the norm of their times, of this order
    source: str  # of the timings


_FITTED = {arch: Calibration(**fields) for arch, fields in json.loads(CALIBRATIONS.read_text()).items()}


@dataclass(frozen=True)
class Target:
    capability: int
    features: Features
    shared_bytes: int  # the most that one block may ask for
    shared_bytes_per_sm: int
    threads_per_sm: int
    # A typical card. These guide the choice of a schedule; a launch reads the real SM count.
    card: str
    sm_count: int
    tensor_tflops: float  # dense, 16-bit operands, float32 sums
    float32_tflops: float
    memory_gb_per_s: float
    calibration: Calibration = _FITTED["sm_90"]  # borrowed, until a card of its own has been timed

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def instruction_set(self) -> str:
        """What NVRTC and nvcc are asked for."""
        return self.name + "a" * self.features.own_instruction_set


KB = 1024
TARGETS = {
    target.name: replace(target, calibration=_FITTED.get(target.name, target.calibration))
    for target in (
        Target(75, TURING, 64 * KB, 64 * KB, 1024, "T4", 40, 65, 8.1, 320),
        # An A100 allows 163 KB, but source planned within 99 KB runs on every later GPU.
        Target(80, AMPERE, 99 * KB, 164 * KB, 2048, "A100", 108, 312, 19.5, 2039),
        Target(86, AMPERE, 99 * KB, 100 * KB, 1536, "RTX 3090", 82, 71, 35.6, 936),
        Target(87, AMPERE, 163 * KB, 164 * KB, 1536, "Jetson AGX Orin", 16, 43, 5.3, 205),
        Target(89, ADA, 99 * KB, 100 * KB, 1536, "RTX 4090", 128, 165, 82.6, 1008),
        Target(90, HOPPER, 227 * KB, 228 * KB, 2048, "H100", 132, 989, 67, 3350),
        Target(100, BLACKWELL, 227 * KB, 228 * KB, 2048, "B200", 148, 2250, 75, 8000),
        Target(120, BLACKWELL, 99 * KB, 100 * KB, 1536, "RTX 5090", 170, 210, 105, 1792),
    )
}
PORTABLE = TARGETS["sm_80"]


def target_named(arch: str) -> Target:
    for target in TARGETS.values():
        if str(arch).lower() in (target.name, target.instruction_set):
            return target
    raise SpecError(f"unknown arch {arch!r}; choose from {', '.join(TARGETS)}")


def instruction_set(arch: str) -> str:
    """Also of an architecture that convgen does not plan for, but may compile for."""
    return TARGETS[arch].instruction_set if arch in TARGETS else arch
