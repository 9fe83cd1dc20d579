"""The host's side of a call with a PyTorch tensor: `python -m benchmarks.call_overhead`. Needs no GPU.

The driver is idle_driver.c, which does nothing, behind the real bindings. The tensors are real ones on the
CPU, passed off as the GPU's, so PyTorch's share, its DLPack export and the result's allocation, is counted.
"""

import ctypes
import itertools
import os
import subprocess
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import mean
from typing import Any
from unittest.mock import patch

import convgen
from benchmarks.sample import conv
from convgen.api import read_model
from convgen.checkpoint import seeded_checkpoint
from convgen.compiler.driver import lower_model
from convgen.measure.worker import Worker
from convgen.nvrtc import compile_cuda
from convgen.program.records import Strided
from convgen.runtime.gpu.driver import LEGACY_STREAM
from convgen.runtime.selection import default_target

HERE = Path(__file__).parent
SHAPE = (1, 64, 8, 8)
CALLS, ROUNDS = 100, 101
NEW_SIZES = 1000
CAPABILITIES = (80, 90)

Calls = dict[str, Callable[[], object]]


def net_of(spec: dict[str, Any]) -> convgen.Net:
    model = read_model(spec | {"dtype": "float16", "layout": "channels_last"})
    made = lower_model(model, None, default_target("cuda:0"))
    graph = made.spec.graph
    return convgen.Net(made, "cuda:0", seeded_checkpoint(graph.stored_weights, graph.dtype))


def warm_calls(torch: Any, device: str) -> Calls:
    def tensor() -> Any:
        return torch.randn(SHAPE, device=device).half().contiguous(memory_format=torch.channels_last)

    layers = [conv("auto", SHAPE[1], 1)] * 50
    one, fifty = net_of({"input": SHAPE, "layers": layers[:1]}), net_of({"input": SHAPE, "layers": layers})
    sizes = {"height": SHAPE[2], "width": SHAPE[3]}
    named = net_of({"input": [*SHAPE[:2], *sizes], "sizes": sizes, "layers": layers})
    x, out = tensor(), tensor()
    inputs, results = itertools.cycle([tensor(), tensor()]), deque(maxlen=2)
    stored = one.spec.graph.stored_weights
    weights = {key: torch.randn(weight.shape, device=device) for key, weight in stored.items()}
    forms = {key: Strided("float32", tuple(weight.shape), weight.stride()) for key, weight in weights.items()}
    prepared = one.prepare({"input": SHAPE}, forms, 0)
    return {
        "one layer": lambda: one(x),
        "one layer, with out": lambda: one(x, out=out),
        "one layer, with live weights": lambda: one.run({"input": x}, weights=weights),
        "the same, prepared, with its input at a new address": lambda: prepared.launch(
            LEGACY_STREAM, [each.data_ptr() for each in (next(inputs), out, *weights.values())]
        ),
        "fifty layers": lambda: fifty(x),
        "fifty layers, input and result at new addresses": lambda: results.append(fifty(next(inputs))),
        "fifty layers with named sizes, at one that repeats": lambda: named(x),
    }


def microseconds(calls: Calls, between: Callable[[], object] = lambda: None) -> dict[str, float]:
    """The thread's own CPU time in the best round, since other work on the machine can only add to it."""
    samples = defaultdict(list)
    for _, (name, call) in itertools.product(range(ROUNDS), calls.items()):
        between()
        samples[name].append(_timed(call, CALLS))
    return {name: min(times) for name, times in samples.items()}


def on_gpu() -> dict[str, float]:
    """With the real driver's time in it. gpu.sh records this."""
    import torch

    return microseconds(warm_calls(torch, "cuda"), torch.cuda.synchronize)


def new_sizes(torch: Any) -> list[str]:
    """ResNet-50, called once at each size."""
    sizes = {"height": 224, "width": 224}
    net = net_of(
        read_model(HERE.parent / "specs/resnet50.toml").tables | {"input": [1, 3, *sizes], "sizes": sizes}
    )
    memory = torch.empty(3 * 512 * 512, dtype=torch.float16)
    shapes = Random(0).sample(list(itertools.product(range(64, 513), repeat=2)), 3 * NEW_SIZES)
    pictures = [memory[: 3 * h * w].view(1, h, w, 3).permute(0, 3, 1, 2) for h, w in shapes]
    lines = [f"ResNet-50 with named sizes: {len(list(net.program.launches))} launches"]
    unseen, rounds = iter(pictures), []
    for _ in range(3):
        rounds += [_timed(lambda: net(next(unseen)), CALLS) for _ in range(NEW_SIZES // CALLS)]
        lines.append(f"after {len(rounds) * CALLS:,} sizes: {_held()}")
    return [*lines, f"{min(rounds):5.1f} us  at a new size; {mean(rounds):.1f} over all rounds"]


def without_gpu() -> list[str]:
    import torch

    from convgen.runtime.gpu import libraries

    libraries.Torch.on_gpu = lambda self, array: not array.is_cuda
    torch._C._cuda_getCurrentRawStream = lambda ordinal: 0
    # No kernel will run, so none is compiled.
    with patch("convgen.runtime.selection.binary_for", return_value=compile_cuda("", "sm_80")):
        warm = [f"{us:5.1f} us  {name}" for name, us in microseconds(warm_calls(torch, "cpu")).items()]
        return warm + new_sizes(torch)


def _timed(call: Callable[[], object], times: int) -> float:
    start = time.thread_time()
    for _ in range(times):
        call()
    return (time.thread_time() - start) / times * 1e6


def _held() -> str:
    driver = ctypes.CDLL("libcuda.so.1")
    device, graphs, modules = (
        ctypes.c_long.in_dll(driver, f"idle_{kind}").value for kind in ("bytes", "graphs", "modules")
    )
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return (
        f"host {host / 1e6:.1f} MB, device {device / 1e6:.1f} MB, {graphs} graphs, {modules} modules loaded"
    )


def with_idle_driver(measure: Callable[[], list[str]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", HERE / "idle_driver.c", "-o", Path(folder, "libcuda.so.1")]
        subprocess.run(command, check=True)
        for capability in CAPABILITIES:
            with Worker({"LD_LIBRARY_PATH": folder, "IDLE_CAPABILITY": str(capability)}) as worker:
                print(f"sm_{capability}", *worker.call(600, measure), sep="\n", flush=True)


if __name__ == "__main__":
    from benchmarks import call_overhead  # under its own name, so that the worker can find its functions

    with_idle_driver(call_overhead.without_gpu)
