"""PyTorch's side of a race, in CUDA graphs. Importing this module imports PyTorch."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from convgen.checkpoint import seeded_checkpoint
from convgen.ir.dtypes import DType
from convgen.ir.graph import Graph
from convgen.ir.shapes import Layout
from convgen.measure.rival import Folded, NoRival, Rival, Variant
from convgen.measure.rival.tensorrt import Plan
from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.timing import Contender, race

MATRIX_SIZE = 8192
# These two choose their own layouts inside.
_ONLY = {"compiled": Layout.CHANNELS_LAST, "tensorrt": Layout.CHANNELS_FIRST}


def versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "cudnn": str(torch.backends.cudnn.version())}


@contextmanager
def working_on(gpu: Gpu, dtype: DType) -> Iterator[None]:
    """PyTorch at its best, on the stream that a race times, and with TF32 only where convgen uses it."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = dtype is DType.TFLOAT32
    stream = torch.cuda.ExternalStream(gpu.stream, gpu.ordinal)
    with torch.cuda.device(gpu.ordinal), torch.cuda.stream(stream), torch.no_grad():
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def race_pytorch(
    gpu: Gpu, ours: dict[str, Contender], graph: Graph, ways: Collection[str]
) -> tuple[dict[str, float], dict[str, str]]:
    """Our times and those of each of these `Variant.calls`, and why it refused the other ways."""
    copies = max(contender.runs for contender in ours.values())
    folded = Folded(graph, seeded_checkpoint(graph.stored_weights, graph.dtype), gpu.name)
    variants = [
        Variant(layout, calls) for layout in Layout for calls in ways if _ONLY.get(calls, layout) is layout
    ]
    with working_on(gpu, graph.dtype):
        pool = torch.cuda.graph_pool_handle()  # the graphs never run together, and nobody reads their results
        theirs, refused = {}, {}
        for variant in variants:
            try:
                theirs[str(variant)] = _captured(folded, variant, copies, pool)
            except (NoRival, RuntimeError) as error:
                refused[str(variant)] = str(error).partition("\n")[0]
        times = race(gpu, ours | theirs)
        theirs.clear()  # so that their memory goes back to the driver
    return times, refused


def matrix_tflops(gpu: Gpu, dtype: DType) -> float:
    with working_on(gpu, dtype):
        size = (MATRIX_SIZE, MATRIX_SIZE)
        a, b, c = (
            torch.randn(size, dtype=getattr(torch, dtype.numpy.name), device=gpu.name) for _ in range(3)
        )
        times = race(gpu, {"product": Contender(lambda: torch.mm(a, b, out=c))})
    return 2 * MATRIX_SIZE**3 / times["product"] / 1e6


def _captured(folded: Folded, variant: Variant, copies: int, pool: Any) -> Contender:
    rivals = [Rival(folded, variant) for _ in range(copies)]
    runs: list[Any] = list(rivals)
    if variant.calls == "compiled":
        torch.compiler.reset()  # past a few nets, it would fall back on separate calls
        runs = [torch.compile(rival, dynamic=False, fullgraph=True) for rival in rivals]
    if variant.calls == "tensorrt":
        plan = Plan(rivals[0])
        runs = [plan.engine() for _ in rivals]
    sets = [(run, rival.random_inputs()) for run, rival in zip(runs, rivals, strict=True)]
    for run, inputs in sets:
        run(inputs)  # cuDNN's search, and any compiling, cannot happen inside a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        results = [run(inputs) for run, inputs in sets]  # all alive at once, so that each has its own memory
    del results

    def replay(sets: object = sets) -> None:  # the graph reads their memory, so they live as long as it
        graph.replay()

    return Contender(replay, copies)
