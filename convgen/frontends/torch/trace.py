"""A module as a graph of ATen ops with no writes in place."""

import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.export import _trace
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import symbolic_shapes

from convgen.errors import SpecError
from convgen.frontends.torch.aliasing import tells_view_from_copy
from convgen.frontends.torch.autocast import present_autocast, under
from convgen.frontends.torch.eager import as_in_eager
from convgen.frontends.torch.symbols import OpenAxes, export_symbolic, guards_of, names_of, settled_guards


@dataclass(frozen=True)
class Trace:
    """The graph takes `stored` and then the caller's arguments. It gives `changed` and then the results."""

    module: Any  # a torch.fx.GraphModule
    stored: dict[str, Any]  # by their keys in the state dict
    changed: list[int]  # the positions of the placeholders that the module writes to
    structure: Any  # of the results, as a TreeSpec
    guards: list[Any]  # SymPy's expressions of its symbols. The graph holds only where they are true
    names: dict[Any, str]  # of those symbols
    built_in: tuple[str, ...] = ()  # the keys of stored numbers whose present values the graph holds

    @property
    def placeholders(self) -> list[Any]:
        return [node for node in self.module.graph.nodes if node.op == "placeholder"]

    @property
    def results(self) -> list[Any]:
        return list(self.module.graph.output_node().args[0][len(self.changed) :])


def trace(module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], axes: OpenAxes = ()) -> Trace:
    """Its shapes are static, but for the `axes`. Under autocast, it holds each cast."""
    symbolic = any(axes)
    try:
        with as_in_eager(), torch.no_grad(), under(present_autocast()), _quietly():
            if symbolic:
                exported = export_symbolic(module, arguments, keywords, axes)
            else:
                exported = torch.export.export(module, tuple(arguments), dict(keywords), strict=False)
            # An empty table decomposes nothing, but takes out the writes in place.
            with settled_guards() if symbolic else nullcontext():
                program = exported.run_decompositions({})
    except Exception as error:  # the module's own code runs here
        raise SpecError(
            f"torch.export cannot trace it: {(str(error).strip() or repr(error)).splitlines()[0]}"
        ) from error
    if symbolic and tells_view_from_copy(exported.graph):
        raise SpecError("it writes to a tensor that is a view at some sizes and a copy at others")
    for node in program.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
    ):
        program.graph.erase_node(node)
    _drop_checks_of_lengths(program.graph)

    signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
    stored = [spec.target for spec in signature.input_specs if spec.kind is not InputKind.USER_INPUT]
    names = [spec.target or spec.arg.name for spec in signature.input_specs]
    changed = [spec.target for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]
    if not set(stored) <= set(tensors) or not set(changed) <= set(names):
        raise SpecError("it has side effects")
    return Trace(
        program.graph_module,
        {key: tensors[key] for key in stored},
        [names.index(name) for name in changed],
        program.call_spec.out_spec,
        guards_of(exported.graph) if symbolic else [],
        names_of(exported.graph, axes) if symbolic else {},
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Export would print the graph so far when it fails, and record a stack for each node, which is slow."""
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),
        patch.object(_trace, "print", lambda *_, **__: None, create=True),
        patch.object(symbolic_shapes.log, "disabled", True),
        patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True),
    ):
        yield


def _drop_checks_of_lengths(graph: Any) -> None:
    """The trace asserts that a length which depends on the data is not negative."""
    for check in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        test = check.args[0]
        if getattr(test, "target", None) is operator.ge and test.args[1] == 0:
            graph.erase_node(check)
            for unread in (test, test.args[0]):
                if not unread.users:
                    graph.erase_node(unread)
