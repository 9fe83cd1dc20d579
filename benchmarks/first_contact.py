"""What is tried first on a GPU, from small to large. Each function raises if it finds something wrong.

`python -m benchmarks.first_contact NAME...` runs those samples in one process, for compute-sanitizer.
"""

import sys
from collections.abc import Collection
from random import Random
from typing import Any

import numpy as np

from benchmarks.families import EVERY_SAMPLE
from benchmarks.layers import Row, spec_of
from benchmarks.packing import compare_packing, in_any_form
from benchmarks.sample import Sample, conv
from convgen.api import read_model
from convgen.check import seeded_inputs, sizes_to_try
from convgen.checkpoint import seeded_checkpoint
from convgen.compiler.driver import lower_model
from convgen.compiler.lowering.lower import pieces_of
from convgen.compiler.lowering.piece import Piece
from convgen.frontends.spec.build import build_spec
from convgen.measure.bench import WrongResult, against_the_oracle
from convgen.measure.trial import comparable
from convgen.net.net import Net
from convgen.program.target import Target, target_named
from convgen.runtime.selection import EMULATOR, default_target, gpu_named

DEVICE = "cuda:0"
# Tried first, on integers. In wgmma_im2col no two axes or sides are alike, so a swap in a tensor map shows.
TILES = [
    sample for sample in EVERY_SAMPLE if sample.name in ("gemm_one_step", "wgmma_one_tile", "wgmma_im2col")
]
CHAIN = Sample("chain", [2, 64, 12, 12], [conv("auto", 64, 3, padding=1, activation="relu")] * 3)
# Their recipes have every step but a concatenation, and every rounding.
_FOLDED = [{"op": "upsample", "scale_factor": 2}, conv("auto", 24, 3, padding=1), {"op": "batch_norm"}]
PACKED = [
    Sample(f"folds_{dtype}", [2, 16, 6, 5], _FOLDED, dtype) for dtype in ("float16", "bfloat16", "tfloat32")
]


def unvetted(spec: object, arch: str | None = None, distrusted: Collection[str] = ()) -> Net:
    """As `compile` gives, but a kernel that is wrong on this GPU stays in, to be found and reported."""
    target = target_named(arch) if arch else default_target(DEVICE)
    return Net(lower_model(read_model(spec), None, target, distrusted), DEVICE, None)


def convolution_of(spec: dict[str, Any], target: Target) -> Piece:
    """That of a row of the suite, ready to be lowered alone."""
    return comparable(pieces_of(build_spec(spec).graph, target))[0]


def on_integers(sample: Sample, arch: str) -> None:
    """Small integers sum exactly in any order, so the GPU, the emulator and the oracle must be equal."""
    net = Net(sample.lowered(arch), DEVICE, None)
    random, graph = np.random.default_rng(0), net.spec.graph
    weights = {key: random.integers(-2, 3, weight.shape) for key, weight in graph.stored_weights.items()}
    x = random.integers(-2, 3, graph.inputs[0].shape)
    emulated = Net(net.compilation, EMULATOR, weights)
    on_gpu = Net(net.compilation, DEVICE, weights)(x)
    for witness, expected in (("the emulator", emulated(x)), ("the oracle", emulated.reference(x))):
        if wrong := np.argwhere(on_gpu != expected).tolist():
            found = f"{on_gpu[tuple(wrong[0])]} for {expected[tuple(wrong[0])]}"
            raise WrongResult(f"{len(wrong)} elements differ from {witness}'s, first {found} at {wrong[0]}")


def on_seeded_data(sample: Sample, arch: str) -> None:
    against_the_oracle(Net(sample.lowered(arch), DEVICE, None))


def packed_by_a_kernel(sample: Sample, arch: str) -> None:
    """The host's bytes. Then calls that bring their weights, the last as a replay, give what kept ones do."""
    compilation = sample.lowered(arch)
    graph, inputs = (
        compilation.spec.graph,
        seeded_inputs(compilation.spec.at(compilation.program.sizes.typical).graph),
    )
    weights = in_any_form(seeded_checkpoint(graph.stored_weights, graph.dtype), Random(sample.name))
    compare_packing(compilation.program, weights, gpu_named(DEVICE))
    net = Net(compilation, DEVICE, weights)
    if not all(np.array_equal(net.run(inputs, weights=weights), net.run(inputs)) for _ in range(2)):
        raise WrongResult("a call that packs its weights differs from one that does not")


def at_changing_sizes(sample: Sample, arch: str) -> None:
    """`check` tries three sizes. At each, a replayed graph must then give what plain launches gave."""
    net = Net(sample.lowered(arch), DEVICE, None)
    against_the_oracle(net)
    graph = net.spec.graph
    net = Net(net.compilation, DEVICE, seeded_checkpoint(graph.stored_weights, graph.dtype))
    tried = sizes_to_try(net.program)[::-1]
    inputs = [seeded_inputs(net.spec.at(values).graph) for values in tried]
    plain, _, replayed = ([net.run(each) for each in inputs] for _ in range(3))
    for values, first, last in zip(tried, plain, replayed, strict=True):
        if not np.array_equal(first, last):
            raise WrongResult(f"at {values}, a replay differs from the first call")


def shrunk(row: Row, dtype: str) -> dict[str, Any]:
    """A row's geometry on `direct`, small enough for the oracle."""
    spec = spec_of(row, dtype, "direct")
    (layer,), (_, channels, *sizes) = spec["layers"], spec["input"]
    groups = min(layer["groups"], 3)
    inputs, outputs = (
        groups * min(total // layer["groups"], 5) for total in (channels, layer["out_channels"])
    )
    axes = zip(sizes, layer["kernel_size"], layer["dilation"], layer["stride"], strict=True)
    small = [min(size, (kernel - 1) * dilation + 2 * stride + 1) for size, kernel, dilation, stride in axes]
    return {
        **spec,
        "input": [2, inputs, *small],
        "layers": [{**layer, "out_channels": outputs, "groups": groups}],
    }


if __name__ == "__main__":
    for sample in EVERY_SAMPLE:
        if sample.name in sys.argv[1:]:
            on_seeded_data(sample, default_target(DEVICE).name)
            print(sample.name, flush=True)
