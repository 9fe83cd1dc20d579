"""The GPU architectures that convgen plans for."""

from dataclasses import dataclass

from convgen.errors import SpecError


@dataclass(frozen=True)
class Target:
    capability: int
    shared_bytes: int  # the most that one block may ask for
    shared_bytes_per_sm: int
    threads_per_sm: int
    # A typical card. These guide the choice of a schedule; a launch reads the real SM count.
    card: str
    sm_count: int
    tensor_tflops: float  # dense, 16-bit operands, float32 sums
    float32_tflops: float
    memory_gb_per_s: float

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_cp_async(self) -> bool:
        """Also whether it has mma for bfloat16 and tfloat32, and the m16n8k16 shape."""
        return self.capability >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90


KB = 1024
TARGETS = {
    target.name: target
    for target in (
        Target(75, 64 * KB, 64 * KB, 1024, "T4", 40, 65, 8.1, 320),
        # An A100 allows 163 KB, but source planned within 99 KB runs on every later GPU.
        Target(80, 99 * KB, 164 * KB, 2048, "A100", 108, 312, 19.5, 2039),
        Target(86, 99 * KB, 100 * KB, 1536, "RTX 3090", 82, 71, 35.6, 936),
        Target(87, 163 * KB, 164 * KB, 1536, "Jetson AGX Orin", 16, 43, 5.3, 205),
        Target(89, 99 * KB, 100 * KB, 1536, "RTX 4090", 128, 165, 82.6, 1008),
        Target(90, 227 * KB, 228 * KB, 2048, "H100", 132, 989, 67, 3350),
        Target(100, 227 * KB, 228 * KB, 2048, "B200", 148, 2250, 75, 8000),
        Target(120, 99 * KB, 100 * KB, 1536, "RTX 5090", 170, 210, 105, 1792),
    )
}
PORTABLE = TARGETS["sm_80"]


def target_named(arch: str) -> Target:
    name = str(arch).lower().replace("sm_90a", "sm_90")
    if name not in TARGETS:
        raise SpecError(f"unknown arch {arch!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]
