"""Delete each barrier, wait and fence from each sample's PTX in turn, and see whether the emulator objects.

python -m benchmarks.deletions [SAMPLE ...]

One deletion is one statement of the CUDA source, with all the copies that unrolling made of it.
"""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.families import SAMPLES
from benchmarks.sample import Sample
from convgen.check import check, seeded_inputs
from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.compiler.lowering.lower import Compilation
from convgen.emulator.parser import parse
from convgen.emulator.syntax import Instruction
from convgen.errors import SpecError
from convgen.frontends.spec.build import build_spec
from convgen.ir.graph import Graph
from convgen.nvrtc import Binary, compile_cuda
from convgen.program.records import Launch, Program
from convgen.program.target import target_named
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor

ARCHES = ("sm_75", "sm_80", "sm_90")
SYNCHRONISING = re.compile(r"bar\.|barrier\.|fence\.|membar\.|mbarrier\.arrive|.*(wait|commit_group|\.fence)")


class Statement(NamedTuple):
    sample: str
    family: str
    opcode: str
    source: str  # with the line before it, and the calls that lead to it


def without(ptx: str, instructions: list[Instruction]) -> str:
    lines = ptx.split("\n")
    for instruction in instructions:
        # A wait on an mbarrier has a result, which becomes "done".
        stand_in = r"setp.eq.u32 \1, 0, 0;" if "_wait.parity" in instruction.opcode else "nanosleep.u32 0;"
        pattern, row = rf"{re.escape(instruction.opcode)}(?![\w.])\s*([^,;]*)[^;]*;", instruction.ptx_line - 1
        lines[row], found = re.subn(pattern, stand_in, lines[row], count=1)
        assert found, f"{instruction} is not on one line"
    return "\n".join(lines)


class MidNetwork(EmulatedDevice):
    """Treats even a program's first launch as one that may overlap another."""

    def launch(self, module: str, launch: Launch, blocks: int, parameters: Sequence[bytes]) -> None:
        super().launch(module, replace(launch, overlaps=True), blocks, parameters)


def statements(
    sample: Sample, lowered: Compilation, ptx: str
) -> Iterator[tuple[Statement, list[Instruction]]]:
    source = lowered.device_code.split("\n")
    families = {launch.kernel: group.family for group in lowered.program.groups for launch in group.launches}
    for kernel, family in families.items():
        copies = defaultdict(list)
        for instruction in parse(ptx, kernel).instructions:
            if SYNCHRONISING.match(instruction.opcode):
                copies[instruction.opcode, instruction.source_lines].append(instruction)
        for (opcode, lines), instructions in copies.items():
            quoted = " > ".join(" ".join(" ".join(source[line - 2 : line]).split()) for line in lines)
            yield Statement(sample.name, family, opcode, quoted), instructions


def objection(graph: Graph, program: Program, binary: Binary) -> str | None:
    weights = seeded_checkpoint(graph.stored_weights, graph.dtype)
    device = MidNetwork if target_named(program.arch).features.dependent_launch else EmulatedDevice
    executor = Executor(program, binary, pack_weights(program, weights), device(sm_count=2))
    failure = check(graph, executor, weights, seeded_inputs(graph)).first_failure
    return failure.detail if failure else None


def deletions(sample: Sample, arches: Sequence[str] = ARCHES) -> dict[Statement, str | None]:
    """What each deletion leads to on the first target that objects: a fault, or a wrong answer."""
    graph = build_spec(sample.spec).graph
    objections: dict[Statement, str | None] = {}
    for arch in [sample.arch] if sample.arch else arches:
        try:
            lowered = sample.lowered(arch)
        except SpecError:  # sm_75 lacks some dtypes and families
            continue
        binary = compile_cuda(lowered.device_code, arch)
        assert not (fault := objection(graph, lowered.program, binary)), f"{sample.name} on {arch}: {fault}"
        for statement, instructions in statements(sample, lowered, binary.ptx):
            if not objections.get(statement):
                mutilated = replace(binary, ptx=without(binary.ptx, instructions))
                objections[statement] = objection(graph, lowered.program, mutilated)
    return objections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*")
    parser.add_argument("--verbose", action="store_true", help="print each objection too")
    arguments = parser.parse_args()
    tried: Counter[str] = Counter()
    caught: Counter[str] = Counter()
    for sample in SAMPLES:
        if sample.name in arguments.samples or not arguments.samples:
            for statement, found in deletions(sample).items():
                tried[statement.family] += 1
                caught[statement.family] += bool(found)
                if arguments.verbose or not found:
                    print(
                        sample.name, statement.opcode, found or f"UNNOTICED: {statement.source}", flush=True
                    )
    print("\n| family | deletions | caught |\n| --- | --- | --- |")
    for family, count in tried.items():
        print(f"| {family} | {count} | {caught[family]} |")
    print(f"| all | {tried.total()} | {caught.total()} |")


if __name__ == "__main__":
    main()
