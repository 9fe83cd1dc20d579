"""The Python side of a warm call with a PyTorch tensor: `python -m benchmarks.call_overhead`. Needs no GPU.

The nets are loaded on the tests' stand-in driver, and the driver calls of a warm call are then replaced by
functions that do nothing. The tensors are real ones on the CPU, passed off as the GPU's, so PyTorch's own
share, its DLPack export and the result's allocation, is in the figure.
"""

import itertools
import tempfile
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import convgen
from benchmarks.families import conv
from convgen.checkpoint import seeded_checkpoint
from convgen.compiler.driver import lower_model
from convgen.frontends.source import read_source
from convgen.measure.worker import Worker
from convgen.runtime.selection import default_target

SHAPE = (1, 64, 8, 8)
CALLS, ROUNDS = 200, 51
WARM_CALLS = {
    "cuCtxPushCurrent": (0,),
    "cuStreamIsCapturing": (0, 0),
    "cuGraphExecKernelNodeSetParams": (0,),
    "cuGraphLaunch": (0,),
    "cuLaunchKernelEx": (0,),
    "cuEventRecord": (0,),
    "cuCtxPopCurrent": (0, None),
}


def cases(torch: Any, device: str) -> dict[str, Callable[[], object]]:
    def net_of(layers: int) -> convgen.Net:
        spec = {"input": SHAPE, "dtype": "float16", "layout": "channels_last"}
        model = read_source({**spec, "layers": [conv("auto", SHAPE[1], 1)] * layers})
        made = lower_model(model, None, default_target("cuda:0"))
        return convgen.Net(
            made, "cuda:0", seeded_checkpoint(made.spec.graph.stored_weights, made.spec.graph.dtype)
        )

    def tensor() -> Any:
        return torch.randn(SHAPE, device=device).half().contiguous(memory_format=torch.channels_last)

    one, fifty, x, out = net_of(1), net_of(50), tensor(), tensor()
    inputs, results = itertools.cycle([tensor(), tensor()]), deque(maxlen=2)
    return {
        "one layer": lambda: one(x),
        "one layer, with out": lambda: one(x, out=out),
        "fifty layers": lambda: fifty(x),
        "fifty layers, input and result at new addresses": lambda: results.append(fifty(next(inputs))),
    }


def microseconds(call: Callable[[], object], between: Callable[[], object] = lambda: None) -> float:
    """The thread's own CPU time in the best round, since other work on the machine can only add to it."""
    samples = []
    for _ in range(ROUNDS):
        between()
        start = time.thread_time()
        for _ in range(CALLS):
            call()
        samples.append((time.thread_time() - start) / CALLS * 1e6)
    return min(samples)


def on_gpu() -> dict[str, float]:
    """With the real driver's time in it. gpu.sh records this."""
    import torch

    return {name: microseconds(call, torch.cuda.synchronize) for name, call in cases(torch, "cuda").items()}


def without_gpu() -> dict[str, float]:
    import torch

    from convgen.runtime.gpu import libraries
    from convgen.runtime.gpu.driver import cuda
    from tests.standin.system import Allocation, system

    system.holding = lambda address, size, ordinal: Allocation(ordinal, address, size, True)
    libraries.Torch.on_gpu = lambda self, array: not array.is_cuda
    torch._C._cuda_getCurrentRawStream = lambda ordinal: 0
    calls = cases(torch, "cpu")
    for call in calls.values():
        call()
    system.pending.clear()  # never run: the addresses are the host's
    system.finish = lambda *ends: None
    stream_id = (0, system.streams[0].id)
    for name, answer in {**WARM_CALLS, "cuStreamGetId": stream_id}.items():
        setattr(cuda, name, lambda *arguments, answer=answer: answer)
    return {name: microseconds(call) for name, call in calls.items()}


def main() -> None:
    from tests.standin import environment

    with tempfile.TemporaryDirectory() as folder, Worker(environment(folder)) as worker:
        for name, us in worker.call(600, without_gpu).items():
            print(f"{us:5.1f} us  {name}")


if __name__ == "__main__":
    from benchmarks import call_overhead  # under its own name, so that the worker can find its functions

    call_overhead.main()
