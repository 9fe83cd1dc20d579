"""A program's launches for one batch size and one workspace, prepared once and run many times."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.driver import call, cuda, fail
from convgen.runtime.gpu.steps import KernelStep, Step

_PROGRAMMATIC_PORT = 1  # CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC


@dataclass(frozen=True)
class EdgeUse:
    """A parameter that points into one of the call's inputs or outputs."""

    edge: int  # counting the inputs, then the outputs
    offset: int
    set_address: Callable[[int], None]


@dataclass
class Script:
    """Steps whose parameters point at `edges`."""

    edges: Sequence[int]
    steps: list[Step] = field(default_factory=list)
    uses: dict[KernelStep, list[EdgeUse]] = field(default_factory=dict)

    def enqueue(self, stream: int) -> None:
        for step in self.steps:
            step.enqueue(stream)


class Replay:
    """A script as one CUDA graph. When a result lies somewhere new, only the launches that touch it change.

    The graph is built node by node: a capture of our own would break a synchronisation on any other thread.
    A lone launch needs no graph.
    """

    def __init__(self, gpu: Gpu, script: Script) -> None:
        self._script = script
        self._executable = None
        self._nodes: dict[Step, Any] = {}
        with ExitStack() as owned:
            if len(script.steps) > 1:
                graph = call(cuda.cuGraphCreate, 0)
                owned.callback(gpu.release, cuda.cuGraphDestroy, graph)
                nodes = [(step, step.add_to(graph)) for step in script.steps]
                for (_, earlier), (step, later) in pairwise(nodes):
                    call(cuda.cuGraphAddDependencies, graph, [earlier], [later], [_edge_before(step)], 1)
                self._nodes = dict(nodes)
                self._executable = call(cuda.cuGraphInstantiate, graph, 0)
                owned.callback(gpu.release, cuda.cuGraphExecDestroy, self._executable)
            self.close = owned.pop_all().close  # the driver lets a graph that is running finish

    def launch(self, stream: int, edges: Sequence[int]) -> None:
        if edges != self._script.edges:
            self._move_to(edges)
        if self._executable is None:
            self._script.enqueue(stream)
        elif status := cuda.cuGraphLaunch(self._executable, stream)[0]:
            fail("cuGraphLaunch", status)

    def _move_to(self, edges: Sequence[int]) -> None:
        script = self._script
        # If this is cut short, the next call finds that every edge has moved.
        before, script.edges = script.edges, [0] * len(edges)
        for step, uses in script.uses.items():
            moved = False
            for use in uses:
                if edges[use.edge] != before[use.edge]:
                    use.set_address(edges[use.edge] + use.offset)
                    moved = True
            if moved and self._executable is not None:
                step.update(self._executable, self._nodes[step])
        script.edges = edges


def _edge_before(step: Step) -> Any:
    edge = cuda.CUgraphEdgeData()
    if step.overlaps:
        edge.from_port = _PROGRAMMATIC_PORT
        edge.type = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
    return edge
