"""A digest of each kernel's machine code, to show that a change leaves it as it was.

    python -m benchmarks.machine_code > before.txt
    python -m benchmarks.machine_code | diff before.txt -

Text that has not changed comes from the cache, so a change that only moves Python takes seconds.
"""

import argparse
import hashlib
import struct
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import layers
from benchmarks.families import EVERY_SAMPLE
from convgen.compiler.lowering.lower import lower
from convgen.frontends.spec.build import build_spec
from convgen.nvrtc import compile_cuda
from convgen.program.target import target_named

ARCHES = ("sm_80", "sm_90")


def code_sections(cubin: bytes) -> Iterator[bytes]:
    """A cubin is an ELF file, with an executable section for each kernel."""
    table, size, count = struct.unpack_from("<40xQ10xHH", cubin)
    for index in range(count):
        flags, start, length = struct.unpack_from("<8xQ8xQQ", cubin, table + index * size)
        if flags & 4:
            yield cubin[start : start + length]


def digest(spec: dict[str, Any], arch: str) -> str:
    lowered = lower(build_spec(spec), target_named(arch), fusing="most")
    sections = code_sections(compile_cuda(lowered.device_code, arch).cubin)
    kernels = sorted(f"{len(code) // 16}:{hashlib.sha256(code).hexdigest()[:12]}" for code in sections)
    return " ".join([spec["name"], arch, *kernels])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", default=[""], help="samples and rows whose name holds this text")
    only = parser.parse_args().only
    cases = [(sample.spec, arch) for sample in EVERY_SAMPLE for arch in ARCHES if sample.arch in (None, arch)]
    cases += [(layers.spec_of(row), arch) for row in layers.rows() for arch in ARCHES]
    cases = [case for case in cases if any(text in case[0]["name"] for text in only)]
    with ProcessPoolExecutor() as pool:
        for line in pool.map(digest, *zip(*cases, strict=True)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
