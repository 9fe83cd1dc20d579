"""A program's launches at one size and in one workspace, prepared once and run many times."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from convgen.runtime.gpu.device import Gpu
from convgen.runtime.gpu.driver import call, cuda, fail
from convgen.runtime.gpu.script import Script
from convgen.runtime.gpu.steps import Step

_PROGRAMMATIC_PORT = 1  # CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC


class Replay:
    """Scripts as one CUDA graph. When a result lies somewhere new, only the launches that touch it change.

    The graph is built node by node: a capture of our own would break a synchronisation on any other thread.
    A lone launch needs no graph.
    """

    def __init__(self, gpu: Gpu, scripts: Sequence[Script], edges: Sequence[int] = ()) -> None:
        """The scripts were filled with these edges. With none given, they never move."""
        self._scripts, self._edges = scripts, edges
        uses = (use for script in scripts for use in script.edge_uses()) if edges else ()
        self._uses = [(use, use.pointer.value - edges[use.edge]) for use in uses]
        steps = [step for script in scripts for step in script.steps]
        self._executable = None
        self._nodes: dict[Step, Any] = {}
        with ExitStack() as owned:
            if len(steps) > 1:
                graph = call(cuda.cuGraphCreate, 0)
                owned.callback(gpu.release, cuda.cuGraphDestroy, graph)
                nodes = [(step, step.add_to(graph)) for step in steps]
                for (_, earlier), (step, later) in pairwise(nodes):
                    call(cuda.cuGraphAddDependencies, graph, [earlier], [later], [_edge_before(step)], 1)
                self._nodes = dict(nodes)
                self._executable = call(cuda.cuGraphInstantiate, graph, 0)
                owned.callback(gpu.release, cuda.cuGraphExecDestroy, self._executable)
            self.close = owned.pop_all().close  # the driver lets a graph that is running finish

    def launch(self, stream: int, edges: Sequence[int] = ()) -> None:
        if edges != self._edges:
            self._move_to(edges)
        if self._executable is None:
            self._scripts[0].enqueue(stream)
        elif status := cuda.cuGraphLaunch(self._executable, stream)[0]:
            fail("cuGraphLaunch", status)

    def _move_to(self, edges: Sequence[int]) -> None:
        # If this is cut short, the next call finds that every edge has moved.
        before, self._edges = self._edges, [0] * len(edges)
        touched = set()
        for use, offset in self._uses:
            if edges[use.edge] != before[use.edge]:
                use.pointer.value = edges[use.edge] + offset
                for encoder in use.maps:
                    encoder.encode()
                touched.update(use.steps)
        if self._executable is not None:
            for step in touched:
                step.update(self._executable, self._nodes[step])
        self._edges = edges


def _edge_before(step: Step) -> Any:
    edge = cuda.CUgraphEdgeData()
    if step.overlaps:
        edge.from_port = _PROGRAMMATIC_PORT
        edge.type = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
    return edge
