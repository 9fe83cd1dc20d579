"""Values past their dtype's largest number. A kernel is right to give an infinity, but the net is not."""

from collections.abc import Iterator, Mapping
from itertools import pairwise, takewhile

import numpy as np

from convgen import oracle
from convgen.check.known import Known, ancestry
from convgen.check.report import GroupReport
from convgen.ir.dtypes import Array, DType
from convgen.ir.expr import EXPONENTIALS, PARTIAL, POLES, Call, Number, Operand
from convgen.ir.graph import Graph, Node
from convgen.oracle.rounding import largest
from convgen.program.records import Group, Program


def overflowing_inputs(graph: Graph, inputs: Mapping[str, Array]) -> Iterator[GroupReport]:
    for name, given in inputs.items():
        dtype = graph[name].dtype
        if (lost := np.isfinite(given) & ~np.isfinite(dtype.store(given))).any():
            detail = _complaint(f"the input {name!r}", dtype, np.abs(given[lost].astype(np.float64)).max())
            yield GroupReport(name, (name,), "input", False, None, detail)


def agrees_and_fits(known: Known, group: Group, actual: Array) -> GroupReport:
    """The judge for a user's own weights and input."""
    expected = known.expect(group.holds, group.rewrites_weights, may_overflow=False)
    verdict = oracle.compare(actual, expected)
    lost = ~np.isfinite(actual) & (np.isfinite(expected.value) | _passes_float64(known, group))
    lost &= ~expected.excuses(actual)
    layers = [known.graph[name] for name in group.layers]

    def peak(node: Node) -> float:
        size = np.abs(known.expect(node.name).value, dtype=np.float64)
        counts = ~np.isnan(size) if _passes_float64(known, group) else np.isfinite(size)
        return float(size.max(where=counts, initial=0))

    def beyond(node: Node) -> bool:
        return not node.dtype.is_integer and peak(node) > largest(node.dtype)

    def overflow_explains() -> bool:
        return oracle.compare(actual, known.expect(group.holds, group.rewrites_weights)).ok

    # Between steps a value stays in float32, where it may pass the limit and come back. A product's input
    # is rounded even inside a kernel, and a later step may hide what that did.
    rounded = [node for node, reader in pairwise(layers) if known.graph.multiply_adds(reader)]
    culprits = [node for node in rounded if beyond(node)]
    if not culprits and lost.any():
        culprits = list(takewhile(beyond, reversed(layers)))[::-1] or list(filter(beyond, layers))
    if not culprits and (np.isinf(actual[lost]).any() if verdict.ok else overflow_explains()):
        culprits = list(filter(beyond, layers)) or layers[:1]  # or else only a partial sum was too large
    if not culprits:
        return GroupReport.compared(group, verdict)
    complaint = _complaint(f"the layer {culprits[0].name!r}", culprits[0].dtype, peak(culprits[0]))
    return GroupReport.failed(group, complaint if verdict.ok else f"{complaint}; {verdict}")


def fits(program: Program, packed: Array, known: Known, group: Group, actual: Array) -> GroupReport:
    """The judge for packed weights, which the oracle cannot read. `known` has stand-ins for them.

    A result has overflowed where it is not finite, but would be with any other finite weights.
    """
    calls = list(_calls(known.graph, group))
    may_be_nan = any(call.function in PARTIAL for call in calls)
    lost = np.isinf(actual) if may_be_nan else ~np.isfinite(actual)
    if (
        group.layers
        and lost.any()
        and not any(map(_has_pole, calls))
        and _has_finite_weights(program, packed, group)
        and (_passes_float64(known, group) or np.isfinite(known.expect(group.holds).value[lost]).any())
    ):
        first, *fused = group.layers
        subject = f"the layer {first!r}" + (", or one that is fused with it," if fused else "")
        return GroupReport.failed(group, _complaint(subject, group.result.dtype))
    return GroupReport(group.name, group.layers, group.family, True, None, "nothing overflows")


def _complaint(subject: str, dtype: DType, peak: float = np.inf) -> str:
    reaches = f"reaches {peak:,.6g}, and " if largest(dtype) < peak < np.inf else ""
    remedy = "compile with the dtype bfloat16 or float32, or " if dtype is DType.FLOAT16 else ""
    return (
        f"{subject} overflows: it {reaches}passes the largest {dtype}, {largest(dtype):,.6g}; "
        f"{remedy}scale down the weights or the input"
    )


def _passes_float64(known: Known, group: Group) -> bool:
    """Whether an infinity of the oracle's may be an overflow too, as exp(1000) is."""
    if not any(call.function in EXPONENTIALS for call in _calls(known.graph, group)):
        return False
    nodes = ancestry(known.graph, [group.holds], known.values)
    return all(np.isfinite(known.values.get(node.name, 0)).all() for node in nodes)


def _calls(graph: Graph, group: Group) -> Iterator[Call]:
    return (call for name in group.layers for call in graph[name].epilogue.calls)


def _has_pole(call: Call) -> bool:
    """Whether a finite value that is computed may give an infinity."""
    match call.function, call.arguments[-1]:
        case "div" | "pow", Number(value):
            return call.function == "pow" and value < 0
        case "div", Operand():
            return False
    return call.function in POLES


def _has_finite_weights(program: Program, packed: Array, group: Group) -> bool:
    for name in group.buffers & program.weights.keys():
        buffer = program.buffers[name]
        held = packed[int(buffer.offset) :][: int(buffer.size)]
        if not np.isfinite(held.view(program.weights[name].dtype.numpy)).all():
            return False
    return True
