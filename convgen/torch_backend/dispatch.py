"""Each call of a graph that Dynamo captured: to PyTorch, to a plan for any size, or to one for its shapes."""

import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from convgen.errors import SpecError
from convgen.frontends.spec.build import located
from convgen.frontends.spec.tables import parse
from convgen.frontends.torch.autocast import OFF, present_autocast, under
from convgen.frontends.torch.trace import Trace, trace
from convgen.program.target import target_named
from convgen.runtime.recent import Recent
from convgen.runtime.selection import resolve_device
from convgen.torch_backend.any_size import AnySizePlan
from convgen.torch_backend.captured import Captured, can_be_captured
from convgen.torch_backend.floats import with_first_floats
from convgen.torch_backend.frozen import with_frozen_parts
from convgen.torch_backend.open_axes import OpenGraph
from convgen.torch_backend.partition import is_one_net, partition
from convgen.torch_backend.placements import WHOLE_GRAPH, reason_in, record
from convgen.torch_backend.precision import Rounding, rounding
from convgen.torch_backend.segment import Options

Run = Callable[..., Any]

_NEEDS_GRADIENTS = "the call needs gradients; for inference, call it under torch.no_grad()"
_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "max_autotune": True},
    "max-autotune-no-cudagraphs": {"max_autotune": True},
}


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Run:
    if mode not in _MODES:
        raise SpecError(f"unknown mode {mode!r:.80}; choose from {', '.join(_MODES)}")
    with located("torch.compile's options"):
        chosen = parse(Options, {**_MODES[mode], **(options or {})})
        # Now, since a later failure only sends the ops to PyTorch.
        if chosen.device:
            resolve_device(chosen.device.lower())
        if chosen.arch:
            target_named(chosen.arch)
    return with_first_floats(module, example_inputs, partial(_compiled, options=chosen))


def _compiled(module: Any, example_inputs: Sequence[Any], options: Options) -> Run:
    # Dynamo passes parameters and buffers as arguments, and marks them.
    is_weight = [
        isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
        for value in example_inputs
    ]
    on_cuda = any(getattr(value, "is_cuda", False) for value in example_inputs)
    dispatcher = partial(_Dispatcher, on_cuda=on_cuda, options=options)
    whole = dispatcher(module, is_weight)
    if whole.needs_gradients(example_inputs) and (parts := with_frozen_parts(module, is_weight, dispatcher)):
        record(["the rest of the graph"], "it needs gradients")
        return parts
    return whole


class _Dispatcher:
    def __init__(self, module: Any, is_weight: Sequence[bool], on_cuda: bool, options: Options) -> None:
        self._module, self._is_weight, self._on_cuda, self._options = module, is_weight, on_cuda, options
        self._open = OpenGraph(module, self._is_weight)
        self._for_each_size: set[object] = set()  # the signatures for which no net takes any size
        switches = (node.args for node in module.graph.nodes if node.target is torch._C._set_grad_enabled)
        self._enables_grad = (True,) in switches
        self._plans: dict[tuple[int, ...], tuple[Recent[Run], object]] = {}
        self._captured: set[Run] = set()  # a caller's CUDA graph may replay these at any time
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        reason = _NEEDS_GRADIENTS if self.needs_gradients(arguments) else ""
        rounds = rounding(self._options.tfloat32, self._on_cuda)
        key = reason or (rounds, present_autocast(), *map(_signature, arguments))
        with self._lock:
            plans = self._plans_for(
                list(compress(arguments, self._is_weight)) if self._options.frozen_weights else []
            )
            plan = plans.get(key)
            if not plan and not reason and self._open:
                plan = self._for_any_size(plans, arguments, rounds)
            plan = plan or plans.add(
                key, self._in_pytorch(reason) if reason else self._plan(arguments, rounds)
            )
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._captured.add(plan)
        return plan(*arguments)

    def _plans_for(self, frozen: Sequence[Any]) -> Recent[Run]:
        """Models of one class share a graph. Frozen weights are packed once, so each set has its own."""
        key, plans = tuple(map(id, frozen)), self._plans
        if key not in plans:
            watchers = [weakref.ref(weight, lambda _: plans.pop(key, None)) for weight in frozen]
            plans[key] = Recent(), watchers
        return plans[key][0]

    def _for_any_size(self, plans: Recent[Run], arguments: Sequence[Any], rounds: Rounding) -> Run | None:
        """A graph has several such plans if its sizes choose between branches."""
        signature = (rounds, *self._open.signature(arguments))

        def serves(plan: Run) -> bool:
            return isinstance(plan, AnySizePlan) and plan.signature == signature and plan.takes(arguments)

        if (found := plans.find(serves)) or signature in self._for_each_size:
            return found
        try:
            plan = AnySizePlan(self._open, arguments, self._is_weight, self._options, rounds)
        except Exception as error:  # whatever the cause, there is still a plan for each size
            logging.getLogger("convgen").info("convgen: compiling for each size, since %s", reason_in(error))
            self._for_each_size.add(signature)
            return None
        return plans.add(plan, plan)

    def needs_gradients(self, arguments: Sequence[Any]) -> bool:
        tracks = torch.is_grad_enabled() or self._enables_grad
        return tracks and any(getattr(value, "requires_grad", False) for value in arguments)

    def _in_pytorch(self, reason: str) -> Run:
        record(WHOLE_GRAPH, reason)
        forward: Run = self._module.forward
        return forward

    def _plan(self, arguments: Sequence[Any], rounds: Rounding) -> Run:
        try:
            return self._partitioned(arguments, rounds)
        except Exception as error:  # whatever the cause, PyTorch can still run the graph
            return self._in_pytorch(reason_in(error))

    def _partitioned(self, arguments: Sequence[Any], rounds: Rounding) -> Run:
        traced = trace(self._module, arguments, {})
        is_weight = [*[True] * len(traced.stored), *self._is_weight]
        if not all(is_weight[position] for position in traced.changed):
            # Other arguments may share that memory, and the trace would not know.
            raise SpecError("it writes to one of its inputs")
        weights = [node for node, marked in zip(traced.placeholders, is_weight, strict=True) if marked]
        captures = self._options.cuda_graphs and can_be_captured(traced)
        with under(OFF):
            partition(traced.module, weights, self._options, rounds)
        run: Run = partial(_run_traced, traced)
        run = under(OFF)(run) if present_autocast() else run
        return Captured(run, self._is_weight) if captures and not is_one_net(traced.module) else run


def _run_traced(traced: Trace, *arguments: Any) -> Any:
    everything = (*traced.stored.values(), *arguments)
    results = traced.module.forward(*everything)
    for position, value in zip(traced.changed, results, strict=False):
        everything[position].detach().copy_(value)
    return pytree.tree_unflatten(results[len(traced.changed) :], traced.structure)


def _signature(value: Any) -> object:
    """All that a trace depends on."""
    return (
        (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, torch.Tensor) else value
    )
