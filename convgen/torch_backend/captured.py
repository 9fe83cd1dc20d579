"""A plan as one CUDA graph, with the ops that stay in PyTorch. A net alone replays as a graph anyway."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from convgen.frontends.torch.importer import is_static, results_of
from convgen.frontends.torch.trace import Trace
from convgen.runtime.recent import Recent
from convgen.torch_backend.partition import owner_of

Run = Callable[..., Any]


def can_be_captured(traced: Trace) -> bool:
    """Nothing in it may wait for the GPU. Results are copied out of the graph, so none may share memory."""
    nodes = [node for node in traced.module.graph.nodes if node.op != "output"]
    values = [value for node in nodes for value in results_of(node) if value is not None]
    if not all(is_static(value) and value.is_cuda for value in values):
        return False
    owners = [owner_of(node) for node in traced.results if isinstance(node, torch.fx.Node)]
    return len({*owners, *traced.placeholders}) == len(owners) + len(traced.placeholders)


class Captured:
    """The graph reads weights where they lie, so each set of addresses has its own."""

    def __init__(self, run: Run, is_weight: Sequence[bool]) -> None:
        self._run, self._is_weight = run, is_weight
        self._replays: Recent[Run] = Recent()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():  # the caller's own graph takes the launches
            return self._run(*arguments)
        weights = (value for value, marked in zip(arguments, self._is_weight, strict=True) if marked)
        key = (torch.cuda.current_stream(), *(weight.data_ptr() for weight in weights))
        with self._lock:
            if replay := self._replays.get(key):
                return replay(*arguments)
            results = self._run(*arguments)  # this compiles and loads, which a capture must not
            self._replays.add(key, self._replay(arguments))
            return results

    def _replay(self, arguments: Sequence[Any]) -> Run:
        with torch.inference_mode(False):  # a later call may come outside it
            inputs = {
                position: value.new_empty_strided(value.shape, value.stride())
                for position, value in enumerate(arguments)
                if torch.is_tensor(value) and not self._is_weight[position]
            }
        if any(torch._debug_has_internal_overlap(value) == 1 for value in inputs.values()):
            return self._run
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                results = self._run(*(inputs.get(*each) for each in enumerate(arguments)))
        except Exception as error:  # whatever the cause, the plan has just run without a graph
            logging.getLogger("convgen").warning("convgen: running with no CUDA graph, since %r", error)
            return self._run

        def replay(*arguments: Any) -> Any:
            for position, value in inputs.items():
                value.copy_(arguments[position])
            graph.replay()
            return tree_map_only(torch.Tensor, torch.clone, results)

        return replay
