"""What each row of the layer suite compiles to, and what the emulator counts on a sample of its blocks.

    python -m benchmarks.counts [ROW ...] [--arch sm_90] [--markdown] [--named] [--of weight]

A ROW is a name from layers.csv, or a whole kind such as `depthwise`. No GPU is used and nothing is timed.
`--of weight` and `--of input` count a row's gradients in place of its output. It exits with 1 if a row runs
on a plain kernel, spills, has a main-loop bank conflict or, unless it is depthwise, lacks tensor cores.

`--named` compares each row's machine code with that for named sizes instead. It exits with 1 if those change
the kernel, spill, or lengthen the main loop by over 3%. Where no loop multiplies, the whole kernel counts.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks import layers, sass
from convgen.compiler.lowering.lower import lower
from convgen.emulator import Counters
from convgen.emulator.counters import SECTOR
from convgen.frontends.spec.build import build_spec
from convgen.kernels.core import cost, traffic
from convgen.kernels.core.family import schedule_text
from convgen.nvrtc import Binary, compile_cuda
from convgen.program.records import Program, Role
from convgen.program.target import TARGETS, Target
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor

H100 = TARGETS["sm_90"]
SAMPLED_BLOCKS = 8
# A persistent block does a whole SM's share of a layer. Past this many multiply-adds the emulator is given
# more SMs than the card has, so that such a block stays short. That can only raise the traffic counted.
WORK_PER_SM = 2**25
MOST_GROWTH = 0.03  # of a main loop, with named sizes

HEADINGS = (
    *("row", "arch", "family", "schedule", "registers", "spilled bytes", "shared bytes", "tensor cores"),
    *("H100 floor, us (estimated)", "sector use", "traffic / least", "main-loop conflicts"),
)


@dataclass(frozen=True)
class Counts:
    name: str
    arch: str
    family: str
    schedule: dict[str, int]
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_cores: bool
    floor_us: float
    sector_use: float  # the share of the touched sectors' bytes that the blocks used
    traffic: float  # each block's distinct sectors, summed over the grid, over the layer's least bytes
    conflicts: int  # in the main loops of the sampled blocks

    def cells(self) -> tuple[str, ...]:
        return (
            *(self.name, self.arch, self.family, schedule_text(self.schedule)),
            *map(str, (self.registers, self.spill_bytes, self.shared_bytes)),
            "yes" if self.tensor_cores else "no",
            *(f"{self.floor_us:.1f}", f"{self.sector_use:.0%}", f"{self.traffic:.2f}", str(self.conflicts)),
        )

    def faults(self, row: layers.Row) -> list[str]:
        faults = {
            "a plain kernel": self.family in ("direct", "wgrad_plain"),
            "spills": self.spill_bytes > 0,
            "bank conflicts": self.conflicts > 0,
            "no tensor cores": not self.tensor_cores and row["groups"] != row["in_channels"],
        }
        return [f"{self.name} on {self.arch} FAILS: {fault}" for fault, found in faults.items() if found]


def count(spec: dict[str, Any], target: Target) -> Counts:
    """For a spec of one convolution."""
    lowered = lower(build_spec(spec), target)
    program, (task,), (group,) = lowered.program, lowered.tasks, lowered.program.groups
    binary = compile_cuda(lowered.device_code, target.name)
    usages = [binary.usage(launch.kernel) for launch in group.launches]

    sm_count = max(target.sm_count, task.multiply_adds // WORK_PER_SM)
    counters = run_sample(program, binary, sm_count)
    touched = used = 0.0
    for launch, counted in zip(group.launches, counters, strict=True):
        scale = launch.grid(batch=program.batch, sm_count=sm_count) / len(counted.traffic)
        touched += scale * SECTOR * sum(b.sectors_read + b.sectors_written for b in counted.traffic)
        used += scale * sum(b.bytes_read + b.bytes_written for b in counted.traffic)

    return Counts(
        name=program.name,
        arch=target.name,
        family=group.family,
        schedule=group.schedule,
        registers=max(usage.registers for usage in usages),
        spill_bytes=sum(usage.spill_bytes for usage in usages),
        shared_bytes=max(
            launch.shared_bytes + usage.static_shared_bytes
            for launch, usage in zip(group.launches, usages, strict=True)
        ),
        tensor_cores=any(counted.count("mma") or counted.count("wgmma") for counted in counters),
        floor_us=cost.floor_us(replace(task, target=H100)),
        sector_use=used / touched,
        traffic=touched / traffic.least_bytes(task),
        conflicts=sum(counted.main_loop_bank_conflicts for counted in counters),
    )


def run_sample(program: Program, binary: Binary, sm_count: int, most: int = SAMPLED_BLOCKS) -> list[Counters]:
    """Every buffer is zeros, which the emulator holds only in the pages that a block touches."""

    def sample(blocks: int) -> Sequence[int]:
        return random.Random(0).sample(range(blocks), min(blocks, most))

    device = EmulatedDevice(sm_count, sample)
    executor = Executor(program, binary, np.zeros(program.weights_bytes, np.uint8), device)
    addresses = {}
    for buffer in program.buffers.values():
        if buffer.role is not Role.WEIGHTS:
            size = buffer.size(batch=program.batch)
            addresses[buffer.name] = device.allocate(size)
            device.zero(addresses[buffer.name], size)
    (whole_batch,) = executor.chunks(addresses, {}, program.batch)
    executor.run_chunk(whole_batch)
    return device.counters


@dataclass(frozen=True)
class Code:
    """What the machine code alone says of a spec of one convolution."""

    family: str
    schedule: dict[str, int]
    main_loop: int  # instructions
    registers: int
    spill_bytes: int


def code_of(spec: dict[str, Any], target: Target) -> Code:
    lowered = lower(build_spec(spec), target)
    (group,) = lowered.program.groups
    main = group.launches[0 if lowered.tasks[0].op.sums_batch else -1]
    binary, kernel = compile_cuda(lowered.device_code, target.name), main.kernel
    code, usage = sass.disassemble(binary.cubin, kernel), binary.usage(kernel)
    loop = sass.main_loop(code)
    if not any(instruction.opcode in sass.MULTIPLIES for instruction in loop):
        loop = [instruction for instruction in code if instruction.opcode != "NOP"]
    return Code(group.family, group.schedule, len(loop), usage.registers, usage.spill_bytes)


def compare_named(spec: dict[str, Any], target: Target) -> bool:
    """Prints one line, and says whether named sizes cost the row next to nothing."""
    fixed, named = code_of(spec, target), code_of(layers.with_open_axes(spec), target)
    growth = named.main_loop / fixed.main_loop - 1
    faults = {
        f"becomes {named.family} ({schedule_text(named.schedule)})": named.family != fixed.family
        or named.schedule != fixed.schedule,
        f"spills {named.spill_bytes} bytes": named.spill_bytes > 0,
        "too long": growth > MOST_GROWTH,
    }
    print(
        f"{spec['name']} on {target.name}: {fixed.family}, {fixed.main_loop} -> {named.main_loop} "
        f"instructions ({growth:+.1%}), {fixed.registers} -> {named.registers} registers",
        *(f"FAILS: {fault}" for fault, found in faults.items() if found),
        sep="; ",
        flush=True,
    )
    return not any(faults.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--arch", action="append", choices=TARGETS, help="default: sm_80 and sm_90")
    parser.add_argument("--markdown", action="store_true", help="print a table for the docs")
    parser.add_argument("--named", action="store_true", help="compare fixed sizes with named ones")
    parser.add_argument("--of", default="output", choices=layers.SPECS, help="or one of the gradients")
    options = parser.parse_args()
    spec_of = layers.SPECS[options.of]

    rows = layers.rows()
    if unknown := set(options.rows) - {row[column] for row in rows for column in ("name", "family")}:
        parser.error(f"layers.csv has no row or kind called {', '.join(sorted(unknown))}")
    rows = [row for row in rows if not options.rows or {row["name"], row["family"]} & set(options.rows)]
    arches = options.arch or ["sm_80", "sm_90"]
    if options.named:
        met = [compare_named(spec_of(row), TARGETS[arch]) for row in rows for arch in arches]
        sys.exit(not all(met))
    if options.markdown:
        print(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}")
    faults = []
    for row in rows:
        for arch in arches:
            counts = count(spec_of(row), TARGETS[arch])
            cells = counts.cells()
            faults += counts.faults(row)
            if options.markdown:
                print(f"| {' | '.join(cells)} |", flush=True)
            else:
                figures = ", ".join(map(": ".join, zip(HEADINGS[4:], cells[4:], strict=True)))
                print(f"{cells[0]} on {arch}: {cells[2]} ({cells[3]})\n    {figures}", flush=True)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
