"""Store what self_test.cpp needs in FOLDER/self_test: weights, an input, and limits for each output element.

The limits come from the float64 oracle alone. No kernel runs.
"""

import argparse
from pathlib import Path

import numpy as np

from convgen import oracle
from convgen.check import seeded_inputs
from convgen.checkpoint import load_checkpoint, pack_weights, seeded_checkpoint
from convgen.errors import Error, SpecError
from convgen.export.manifest import read_manifest
from convgen.frontends.spec.build import build_spec

# Limits wider than this share of a typical output would let a wrong kernel pass.
WIDEST_BOUND = 0.25


def store(folder: Path, weights: str | None, tolerance: float | None) -> Path:
    manifest = read_manifest(folder)
    sizes = manifest.program.sizes.typical
    program, graph = manifest.program.typical, build_spec(manifest.spec).at(sizes).graph
    if len(program.inputs) != 1 or len(program.outputs) != 1:
        raise SpecError("this example takes a net of one input and one output")
    wanted = graph.stored_weights
    checkpoint = load_checkpoint(weights, wanted) if weights else seeded_checkpoint(wanted, graph.dtype)
    inputs = {name: graph.dtype.store(x) for name, x in seeded_inputs(graph).items()}

    (x,), (output,), (region,) = inputs.values(), graph.outputs.values(), program.outputs.values()
    rewrites_weights = any(group.rewrites_weights for group in program.groups)
    expected = oracle.expect(graph, output, inputs, checkpoint, rewrites_weights)
    typical = np.sqrt(np.mean(np.square(expected.value, dtype=np.float64)))
    if tolerance is None and not np.median(expected.bound) <= WIDEST_BOUND * typical:
        raise SpecError(
            "this net is so deep that the worst case proves nothing; pass --tolerance, such as 0.02"
        )
    bound = expected.bound if tolerance is None else tolerance * typical

    def in_memory_order(array: np.ndarray) -> np.ndarray:
        return array.transpose(program.layout.order(array.ndim))

    limits = [in_memory_order(expected.value + sign * bound) for sign in (-1.0, 1.0)]
    destination = folder / "self_test"
    destination.mkdir(exist_ok=True)
    (destination / "case.txt").write_text(f"{program.batch} {region.dtype}\n")
    (destination / "weights.bin").write_bytes(pack_weights(program, checkpoint).tobytes())
    (destination / "input.bin").write_bytes(in_memory_order(x).tobytes())
    (destination / "limits.bin").write_bytes(np.stack(limits, axis=-1).astype(np.float64).tobytes())
    return destination


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="one that `convgen build` wrote")
    parser.add_argument("--weights", help="a .safetensors or .npz file; default: seeded weights")
    parser.add_argument(
        "--tolerance",
        type=float,
        help="a share of the output's root mean square; default: each element's worst-case rounding error",
    )
    options = parser.parse_args()
    try:
        print(f"wrote {store(options.folder, options.weights, options.tolerance)}")
    except Error as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
