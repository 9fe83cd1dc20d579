"""The driver calls that build, update and launch a graph."""

from ctypes import POINTER, c_size_t, c_uint, c_uint64
from dataclasses import dataclass, field

from tests.standin import kernels
from tests.standin.abi import CONTEXTS, Handle, Handles, KernelNode, MemsetNode, exported
from tests.standin.driver import filling, not_captured
from tests.standin.kernels import Function
from tests.standin.system import require, system


@dataclass(eq=False)
class Graph:
    work: dict = field(default_factory=dict)  # by node
    functions: dict = field(default_factory=dict)
    before: dict = field(default_factory=dict)


@dataclass(eq=False)
class Executable:
    graph: Graph
    work: dict
    last: object = None


def _add(node, graph, count, work, function=None):
    require(count == 0, "NOT_SUPPORTED", "edges come from cuGraphAddDependencies")
    graph = system.find(graph, Graph)
    node[0] = id(work)
    graph.work[node[0]], graph.functions[node[0]] = work, function


@exported
def cuGraphCreate(graph: Handles, flags: c_uint):
    graph[0] = system.register(Graph())


@exported
def cuGraphDestroy(graph: Handle):
    system.find(graph, Graph, forget=True)


@exported
def cuGraphAddKernelNode(
    node: Handles, graph: Handle, after: Handles, count: c_size_t, kernel: POINTER(KernelNode)
):
    function = system.find(kernel[0].function, Function)
    _add(node, graph, count, kernels.launch_of(function, kernel[0], kernel[0].parameters), function)


@exported
def cuGraphAddMemsetNode(
    node: Handles, graph: Handle, after: Handles, count: c_size_t, fill: POINTER(MemsetNode), context: Handle
):
    require(context == CONTEXTS + system.current(), "INVALID_VALUE", "another context")
    require((fill[0].element, fill[0].height) == (1, 1), "NOT_SUPPORTED", "only a row of bytes")
    _add(node, graph, count, filling(fill[0].address, fill[0].value, fill[0].width))


@exported
def cuGraphAddDependencies(graph: Handle, earlier: Handles, later: Handles, edges: Handles, count: c_size_t):
    graph = system.find(graph, Graph)
    for first, second, edge in zip(earlier[:count], later[:count], edges[:count], strict=True):
        require(edge in (0, 0x010001), "INVALID_VALUE", "an edge is plain, or programmatic in port and type")
        if edge:
            require(
                graph.functions[first] and graph.functions[second], "INVALID_VALUE", "only between kernels"
            )
            kernels.require_overlap(graph.functions[second])
            system.calls["overlapping launches"] += 1
        graph.before.setdefault(second, []).append(first)


@exported
def cuGraphInstantiateWithFlags(executable: Handles, graph: Handle, flags: c_uint64):
    system.current()
    graph, ordered = system.find(graph, Graph), {}
    while len(ordered) < len(graph.work):  # the latest node first, wherever the edges leave a choice
        waiting = (node for node in reversed(graph.work) if node not in ordered)
        node = next(n for n in waiting if all(earlier in ordered for earlier in graph.before.get(n, ())))
        ordered[node] = graph.work[node]
    executable[0] = system.register(Executable(graph, ordered))


@exported
def cuGraphExecKernelNodeSetParams(executable: Handle, node: Handle, kernel: POINTER(KernelNode)):
    executable, function = system.find(executable, Executable), system.find(kernel[0].function, Function)
    require(executable.graph in system.objects.values(), "INVALID_VALUE", "the node's graph was destroyed")
    require(executable.graph.functions.get(node) is function, "INVALID_VALUE", "another node's kernel")
    executable.work[node] = kernels.launch_of(function, kernel[0], kernel[0].parameters)


@exported
def cuGraphLaunch(executable: Handle, stream: Handle):
    executable = system.find(executable, Executable)
    system.own_stream(stream)
    for work in executable.work.values():
        executable.last = system.enqueue(not_captured(stream), work, [executable.last])


@exported
def cuGraphExecDestroy(executable: Handle):
    system.find(executable, Executable, forget=True)
