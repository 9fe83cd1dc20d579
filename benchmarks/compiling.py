"""What convgen costs on the CPU: compiling, loading from the cache, the passes, and the emulator.

Each figure is timed in a process of its own, after its imports. Run it on an idle machine.
"""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks import layers
from convgen import api, nvrtc
from convgen.check import seeded_inputs
from convgen.checkpoint import seeded_checkpoint
from convgen.compiler.driver import spec_of
from convgen.compiler.passes.pipeline import ALL_PASSES, run_passes
from convgen.frontends.source import read_source

SPECS = Path(__file__).parents[1] / "specs"


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def suite_layer(name: str) -> dict[str, Any]:
    return layers.spec_of(next(row for row in layers.rows() if row["name"] == name))


def compiling(source: object, arch: str = "sm_80") -> str:
    nvrtc.version()
    seconds = [timed(lambda: api.compile(source, arch=arch, device="emulator")) for _ in range(2)]
    return f"{seconds[0]:.2f} s ({seconds[1]:.3f} s again in the same process)"


def checking(source: object) -> str:
    seconds = timed(api.compile(source, device="emulator").check)
    return f"{seconds:.2f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"


def running(source: object) -> str:
    graph = spec_of(read_source(source)).graph
    net = api.compile(source, seeded_checkpoint(graph.stored_weights, graph.dtype), device="emulator")
    return f"{timed(lambda: net(**seeded_inputs(graph))):.1f} s, {len(net.kernels)} kernels"


def passes_scaling() -> str:
    def seconds(blocks: int) -> float:
        tables: list[dict[str, Any]] = [{"name": "0", "op": "relu"}]
        for block in range(blocks):
            tables += [
                {"name": f"{block}.conv", "op": "conv", "out_channels": 16, "kernel_size": 1},
                {"name": f"{block}.norm", "op": "batch_norm"},
                {"name": str(block + 1), "op": "add", "from": [f"{block}.norm", str(block)]},
            ]
        graph = spec_of(read_source({"input": [1, 16, 8, 8], "layers": tables})).graph
        return min(timed(lambda: run_passes(graph.with_nodes(graph), ALL_PASSES)) for _ in range(5))

    few, many = seconds(100), seconds(1000)
    return f"{many / few:.1f} times ({few:.3f} s and {many:.3f} s)"


def main() -> None:
    layer, resnet50 = suite_layer("resnet50_s3_3x3"), SPECS / "resnet50.toml"
    measurements: list[tuple[Any, ...]] = [
        ("a 3x3 layer, cold", compiling, layer),
        ("a 3x3 layer, from the cache", compiling, layer),
        ("a 3x3 layer for sm_90, cold", compiling, layer, "sm_90"),
        ("ResNet-50, cold", compiling, resnet50),
        ("ResNet-50, from the cache", compiling, resnet50),
        ("passes, 3,000 layers over 300", passes_scaling),
        ("checking a 64-channel 56x56 3x3 layer", checking, suite_layer("resnet50_s1_3x3_b1")),
        ("ResNet-18 in the emulator", running, SPECS / "resnet18.toml"),
    ]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CONVGEN_CACHE_DIR"] = cache
        for title, function, *arguments in measurements:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                print(f"{title:40}{process.submit(function, *arguments).result()}", flush=True)


if __name__ == "__main__":
    main()
