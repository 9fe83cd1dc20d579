"""The size of a program that links ResNet-50's export and the CUDA runtime, without the weights.

    python -m benchmarks.export_size [--arch sm_90]

It needs nvcc, and no GPU. It fails if a program reaches 5 MB.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from convgen.api import read_model
from convgen.compiler.driver import lower_model
from convgen.emit.c_launcher import nvcc_options
from convgen.export.folder import write_folder
from convgen.program.target import TARGETS, Target

SPEC = Path(__file__).parents[1] / "specs" / "resnet50.toml"
LIMIT_BYTES = 5_000_000


def program_bytes(target: Target, parent: Path) -> int:
    """Built by the header's own nvcc line, so the runtime is static and nothing is stripped."""
    made = lower_model(read_model(SPEC), None, target)
    name = made.program.name
    folder = write_folder(parent, made.spec.tables, made.program, made.source, None)
    (folder / "main.cpp").write_text(
        f'#include "{name}.h"\nint main() {{ return {name}_run(0, 0, 0, 0, 0, 0); }}\n'
    )
    command = ["nvcc", *nvcc_options(target.name).split(), f"{name}.cu", "main.cpp", "-o", "program"]
    subprocess.run(command, cwd=folder, check=True)
    subprocess.run([folder / "program"], check=True)  # a batch of 0 succeeds with no GPU
    return (folder / "program").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", action="append", choices=TARGETS, help="default: sm_80 and sm_90")
    sizes = []
    for arch in parser.parse_args().arch or ["sm_80", "sm_90"]:
        with tempfile.TemporaryDirectory() as parent:
            sizes.append(program_bytes(TARGETS[arch], Path(parent)))
        print(f"ResNet-50 for {arch}: {sizes[-1] / 1e6:.2f} MB", flush=True)
    if max(sizes) >= LIMIT_BYTES:
        sys.exit(f"over the limit of {LIMIT_BYTES / 1e6:g} MB")


if __name__ == "__main__":
    main()
