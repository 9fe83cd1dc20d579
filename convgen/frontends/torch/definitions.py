"""The decompositions by which PyTorch defines some ops in terms of others."""

import warnings
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from convgen.frontends.torch.eager import TRACING
from convgen.frontends.torch.sizes import TracedSizes
from convgen.frontends.torch.symbols import exact_sizes

# These would be unrolled, into several kernels for each step.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "mkldnn_rnn_layer", "_cudnn_rnn")
# These pick other cells than PyTorch's kernels do, and round integers otherwise.
_RESIZING = ("upsample_", "_upsample_")
# Some are written only to be simple: a cumulative sum builds a square mask.
_MOST_GROWTH = 4


def definition(node: Any, sizes: TracedSizes) -> Any:
    """A GraphModule of the node's `all_input_nodes`, or None if PyTorch has none that is fit to run."""
    decompose = _decomposition(node.target)
    traced = [source.meta.get("val") for source in node.all_input_nodes]
    if decompose is None or (mode := detect_fake_mode(traced)) is None:
        return None

    def run(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        arguments, keywords = map_arg((node.args, node.kwargs), given.__getitem__)
        result = decompose(*arguments, **keywords)
        return tuple(result) if isinstance(result, tuple) else result  # a named one would be traced as an op

    guards = mode.shape_env.guards if mode.shape_env else []
    earlier = len(guards)
    try:
        quiet = warnings.catch_warnings(action="ignore")
        with TRACING, quiet, mode, torch.no_grad(), exact_sizes():
            module = make_fx(torch.func.functionalize(run))(*traced)
            if _writes(module):  # a definition in C++ shows its writes only once it is traced
                module = make_fx(torch.func.functionalize(module))(*traced)
    except Exception:  # each raises what it likes for a case that it does not cover
        return None
    finally:
        if sizes.symbols:  # it may have asked about them
            for guard in guards[earlier:]:
                sizes.settle(guard.expr)
    module.graph.eliminate_dead_code()
    steps = module.graph.nodes
    grows = max(map(_largest, steps)) > _MOST_GROWTH * max(map(_largest, (node, *node.all_input_nodes)))
    return None if _writes(module) or grows else module


def _writes(module: Any) -> bool:
    return any(
        hasattr(step.target, "_schema") and step.target._schema.is_mutable for step in module.graph.nodes
    )


def _decomposition(op: Any) -> Callable[..., Any] | None:
    if not isinstance(op, torch._ops.OpOverload) or op.overloadpacket.__name__ in _RECURRENT:
        return None
    if (
        op.__name__.startswith(_RESIZING)
        or op._schema.is_mutable
        or torch.Tag.nondeterministic_seeded in op.tags
    ):
        return None
    # Decompositions may end in PyTorch's primitives, each of which names its counterpart in ATen.
    found: Callable[..., Any] | None = getattr(op, "impl_aten", None) or decomposition_table.get(op)
    return found or (op.decompose if op._can_decompose() else None)


def _largest(node: Any) -> int:
    """The elements of its largest result, at the sizes that were traced."""
    shapes = (value.shape for value in tree_leaves(node.meta.get("val")) if torch.is_tensor(value))
    return max(
        (prod(n if isinstance(n, int) else n.node.hint or 1 for n in shape) for shape in shapes), default=0
    )
