"""How much of implicit_gemm's main loop multiplies, by its machine code. No GPU is used.

    python -m benchmarks.main_loop [ROW ...] [--arch sm_80] [--dtype float16] [--listing]

By default it takes the dense rows of layers.csv whose output channels are a multiple of 128, and exits
with 1 if one spills, has a bank conflict in its main loop, or misses its dtype's share of multiplies.
"""

import argparse
import os
import sys
import time
from tempfile import TemporaryDirectory

from benchmarks import layers, sass
from benchmarks.counts import count
from convgen.compiler.lowering.lower import lower
from convgen.frontends.spec.build import build_spec
from convgen.nvrtc import compile_cuda
from convgen.program.target import TARGETS, Target

LEAST_SHARE = {"float16": 0.45, "float32": 0.80}
HEADINGS = (
    *("row", "dtype", "tile", "stages", "multiplies", "instructions", "share"),
    *("registers", "spilled bytes", "conflicts", "compile, CPU s"),
)


def report(row: layers.Row, dtype: str, target: Target, listing: bool) -> bool:
    """Prints one line of the table, and says whether it meets the aims."""
    spec = layers.spec_of(row, dtype, "implicit_gemm")
    started = time.process_time()
    lowered = lower(build_spec(spec), target)
    binary = compile_cuda(lowered.device_code, target.name)
    seconds = time.process_time() - started

    (launch,) = lowered.program.launches
    loop = sass.main_loop(sass.disassemble(binary.cubin, launch.kernel))
    multiplies = sum(instruction.opcode in sass.MULTIPLIES for instruction in loop)
    share = multiplies / max(len(loop), 1)
    counts = count(spec, target)
    tile = "{tile_rows}x{tile_columns}x{tile_depth}".format(**counts.schedule)
    cells = (row["name"], dtype, tile, counts.schedule["stages"], multiplies, len(loop), f"{share:.1%}")
    figures = (counts.registers, counts.spill_bytes, counts.conflicts, f"{seconds:.2f}")
    print(f"| {' | '.join(map(str, (*cells, *figures)))} |", flush=True)
    if listing:
        print(*loop, dict(sass.opcodes(loop).most_common()), sep="\n")
    return share >= LEAST_SHARE.get(dtype, 0) and not counts.spill_bytes and not counts.conflicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a name from layers.csv")
    parser.add_argument("--arch", default="sm_80", choices=TARGETS)
    parser.add_argument("--dtype", action="append", help="default: float16 and float32")
    parser.add_argument("--listing", action="store_true", help="print each loop too")
    options = parser.parse_args()

    rows = {row["name"]: row for row in layers.rows()}
    if unknown := set(options.rows) - set(rows):
        parser.error(f"layers.csv has no row called {', '.join(sorted(unknown))}")
    wide = [n for n, row in rows.items() if row["family"] == "dense" and int(row["out_channels"]) % 128 == 0]
    print(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}")
    with TemporaryDirectory() as empty_cache:
        os.environ["CONVGEN_CACHE_DIR"] = empty_cache
        met = [
            report(rows[name], dtype, TARGETS[options.arch], options.listing)
            for dtype in options.dtype or LEAST_SHARE
            for name in options.rows or wide
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
