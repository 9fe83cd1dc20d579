"""What fusion leaves of whole networks: launches and bytes, counted in float16, channels-last, for sm_90.

    python -m benchmarks.fusion [NAME ...]            the table, at deployed sizes
    python -m benchmarks.fusion --groups NAME ...     each group, with its bytes
    python -m benchmarks.fusion --loops [NAME ...]    spills and bank conflicts in the fused main loops
    python -m benchmarks.fusion --agree [NAME ...]    at a small size, in the emulator, against PyTorch

A name is any in benchmarks/zoo. One that has no deployed size there is counted at its small one.
"""

import argparse
import json
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

from benchmarks import counts, sass
from convgen.base import cache
from convgen.compiler.driver import lower_model
from convgen.compiler.lowering.choice import choose
from convgen.compiler.lowering.lower import Compilation, lower_piece
from convgen.explain.report import group_figures
from convgen.frontends.model import Model
from convgen.frontends.source import read_source
from convgen.nvrtc import compile_cuda
from convgen.program.target import target_named

# Launches and megabytes, worked out on paper.
AIMS = {
    "resnet50": (45, 4900),
    "mobilenetv2": (24, 200),
    "efficientnet_b0": (64, 700),
    "convnext_tiny": (60, 1400),
    "densenet121": (135, 1600),
    "sd_vae_decoder": (75, 3300),
    "nnunet3d": (28, 1200),
    "esrgan": (20, 470),
    "hifigan": (60, 120),
}
ARCHS = ("sm_80", "sm_90")

_ROOT = Path(__file__).parents[1]
_TRACED_BY = ("benchmarks/zoo", "convgen/frontends/torch", "convgen/frontends/importing")


def traced(name: str) -> Model:
    """Without weights. Tracing is slow, so a spec is kept for as long as the code that wrote it stands."""
    sources = [path.read_text() for folder in _TRACED_BY for path in sorted((_ROOT / folder).glob("*.py"))]
    key = cache.key_of("traced", name, sources)
    if (stored := cache.read(key)) is None:
        from benchmarks import zoo

        entry = (zoo.SMALL | zoo.FULL)[name]
        with warnings.catch_warnings(action="ignore"):
            stored = json.dumps(read_source(entry.build().eval(), entry.input).tables).encode()
        cache.write(key, stored)
    return Model(json.loads(stored), None, name, None)


def lowered(name: str, arch: str = "sm_90") -> Compilation:
    return lower_model(traced(name).with_layout("channels_last"), "float16", target_named(arch))


@dataclass(frozen=True)
class Figures:
    launches: int
    megabytes: float
    estimated_us: float


def figures(compilation: Compilation) -> list[Figures]:
    """Of each group, as `explain` gives them."""
    rows = []
    for group, task in zip(compilation.program.groups, compilation.tasks, strict=True):
        tensor_bytes, _, estimated_us = group_figures(task, group)
        rows.append(Figures(len(group.launches), tensor_bytes / 1e6, estimated_us))
    return rows


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_table(names: list[str], arch: str) -> None:
    print_head("net", "launches", "aim", "MB", "aim", "estimated us")
    for name in names:
        groups = figures(lowered(name, arch))
        launches, megabytes = (f"{aim:,}" for aim in AIMS[name]) if name in AIMS else ("", "")
        print_row(
            name,
            sum(each.launches for each in groups),
            launches,
            f"{sum(each.megabytes for each in groups):,.0f}",
            megabytes,
            f"{sum(each.estimated_us for each in groups):,.0f}",
        )


def print_groups(name: str, arch: str) -> None:
    compilation = lowered(name, arch)
    print_head(name, "op", "result", "family", "launches", "MB", "estimated us")
    rows = zip(compilation.program.groups, compilation.tasks, figures(compilation), strict=True)
    for group, task, each in rows:
        op = ", ".join([str(task.op), *(call.function for call in task.epilogue.calls)])
        numbers = each.launches, f"{each.megabytes:,.2f}", f"{each.estimated_us:,.1f}"
        print_row(group.name, op, task.output, group.family, *numbers)


def has_clean_loops(name: str, arch: str) -> bool:
    """Each distinct fused group is compiled alone, and one block of each launch runs in the emulator."""
    compilation, target = lowered(name, arch), target_named(arch)
    seen, faults = set(), []
    for piece in filter(lambda piece: piece.task.is_fused, compilation.pieces):
        choice = choose(piece.task)
        program, code = lower_piece(piece, choice)
        if code in seen:
            continue
        seen.add(code)
        binary = compile_cuda(code, arch)
        spilling = (each.kernel for each in program.launches if binary.usage(each.kernel).spill_bytes)
        loops = (sass.main_loop(sass.disassemble(binary.cubin, kernel)) for kernel in spilling)
        spills = sum(instruction.opcode in ("LDL", "STL") for loop in loops for instruction in loop)
        sm_count = max(target.sm_count, piece.task.multiply_adds // counts.WORK_PER_SM)
        conflicts = sum(
            each.main_loop_bank_conflicts for each in counts.run_sample(program, binary, sm_count, 1)
        )
        if spills or conflicts:
            faults.append(f"{piece.name} ({choice.family.name}): {spills} spills, {conflicts} conflicts")
    print_row(name, arch, len(seen), "; ".join(faults) or "none")
    return not faults


def agrees(name: str, arch: str) -> bool:
    from benchmarks import zoo
    from benchmarks.zoo.agreement import TOLERANCES, compiled, error_of
    from benchmarks.zoo.seeding import example, responsive

    entry = zoo.SMALL[name]
    module, inputs = responsive(entry), example(entry)
    net = compiled(module, entry, arch)
    error = error_of(net(*inputs), module, inputs)
    holds = error <= TOLERANCES[entry.dtype]
    print_row(name, arch, len(net.kernels), f"{error:.1e}", "yes" if holds else "NO")
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(AIMS))
    parser.add_argument("--arch", help="default: sm_90, and sm_80 too with --agree or --loops")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--groups", action="store_true")
    mode.add_argument("--loops", action="store_true")
    mode.add_argument("--agree", action="store_true")
    arguments = parser.parse_args()
    if arguments.agree or arguments.loops:
        titles = ("launches", "error", "agrees") if arguments.agree else ("fused kernels", "faults")
        print_head("net", "arch", *titles)
        holds = agrees if arguments.agree else has_clean_loops
        archs = [arguments.arch] if arguments.arch else ARCHS
        verdicts = [holds(name, arch) for name in arguments.names for arch in archs]
        sys.exit(0 if all(verdicts) else 1)
    if arguments.groups:
        for name in arguments.names:
            print_groups(name, arguments.arch or "sm_90")
    else:
        print_table(arguments.names, arguments.arch or "sm_90")


if __name__ == "__main__":
    main()
