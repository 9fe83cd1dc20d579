"""The machine instructions that an activation costs beyond ReLU's: `python -m benchmarks.activations`.

They are counted, not timed, in a kernel that does nothing else. Both sides of a branch count.
"""

import argparse

import convgen
from benchmarks.sass import disassemble
from convgen.ir.activations import ACTIVATIONS
from convgen.ir.dtypes import DType


def instructions(activation: str, dtype: DType, arch: str) -> float:
    """For each of the elements that one thread takes."""
    spec = {"input": [1, 1024], "dtype": str(dtype), "layers": [{"op": activation}]}
    net = convgen.compile(spec, arch=arch, device="emulator")
    (launch,) = net.program.launches
    code = disassemble(net.binary.cubin, launch.kernel)
    return sum(not each.text.startswith("NOP") for each in code) / dtype.lanes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ACTIVATIONS))
    parser.add_argument("--dtype", type=DType, default=DType.FLOAT16)
    parser.add_argument("--arch", default="sm_90")
    arguments = parser.parse_args()
    relu = instructions("relu", arguments.dtype, arguments.arch)
    for name in arguments.names:
        print(f"{name:12} {instructions(name, arguments.dtype, arguments.arch) - relu:5.1f}", flush=True)


if __name__ == "__main__":
    main()
