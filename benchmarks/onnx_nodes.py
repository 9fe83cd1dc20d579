"""ONNX's own node tests, through the generated kernels: `python -m benchmarks.onnx_nodes [OP ...]`.

A case passes, or is refused with an error that names the cause. The exit status is 1 if any is wrong.
"""

import argparse
import logging
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase as Case
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import convgen

EXPANDED = "functions, expanded"
# Every input of these is fed when the net is called. Of other ops, all but the first are bound as weights.
ALL_INPUTS_FED = {"Add", "Sub", "Mul", "Div", "Sum", "Mean", "Pow", "Max", "Min", "Mod", "PRelu"}
ALL_INPUTS_FED |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Where"}
ALL_INPUTS_FED |= {"Concat", "MatMul", "Einsum", "GridSample"}

# A disputed case misses its stored result, but not ONNX's reference in float64, to which it is nearer.
Kind = Literal["passed", "disputed", "refused", "wrong"]


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    detail: str = ""


def cases_by_op() -> dict[str, list[Case]]:
    """Every one. A case of several nodes goes by its last."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    found = defaultdict(list)
    for case in cases:
        found[EXPANDED if "_expanded" in case.name else case.model.graph.node[-1].op_type].append(case)
    return dict(sorted(found.items()))


def run_case(case: Case, device: str = "emulator") -> Outcome:
    graph, (inputs, expected) = case.model.graph, case.data_sets[0]
    given = {info.name: _array(value) for info, value in zip(graph.input, inputs, strict=True)}
    fed = list(given) if all(node.op_type in ALL_INPUTS_FED for node in graph.node) else list(given)[:1]
    bound = {name: value for name, value in given.items() if name not in fed}
    try:
        net = convgen.compile(case.model, bound, device=device)
    except convgen.SpecError as error:
        return Outcome("refused", " ".join(str(error).split()))
    results = net(*(np.atleast_1d(given[name]) for name in fed))
    if isinstance(results, dict) and "count" in results:  # of the rows that are no padding
        results = results["output"][: results["count"].item()]
    results = list(results.values()) if isinstance(results, dict) else [results]
    stored = list(map(_array, expected))
    if not (difference := _difference(case, stored, results)):
        return Outcome("passed")
    return Outcome("disputed" if _is_nearer(case, given, stored, results) else "wrong", difference)


def _difference(case: Case, wanted: list[Any], found: list[Any]) -> str:
    """By ONNX's own comparison, at the case's own tolerance. A net gives a scalar as one element."""
    try:
        ends = (list(map(np.atleast_1d, arrays)) for arrays in (wanted, found))
        Runner.assert_similar_outputs(*ends, case.rtol, case.atol)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def _is_nearer(case: Case, given: dict[str, Any], stored: list[Any], results: list[Any]) -> bool:
    """ONNX's reference gave the stored results in the inputs' own type, with a rounding at every step."""
    wide = {name: x.astype(np.float64) if x.dtype == np.float16 else x for name, x in given.items()}
    # An expanded function holds constants of the narrow type, so the op that it stands for is run.
    name = case.name.partition("_expanded")[0]
    twin = next(each for cases in cases_by_op().values() for each in cases if each.name == name)
    exact = ReferenceEvaluator(twin.model).run(None, wide)
    rounded = [y.astype(like.dtype) for y, like in zip(exact, stored, strict=True)]
    return not _difference(case, rounded, results) and all(
        np.abs(ours - y).max() <= np.abs(theirs - y).max()
        for y, ours, theirs in zip(exact, results, stored, strict=True)
    )


def _array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--reasons", action="store_true", help="print why each case was refused")
    arguments = parser.parse_args()
    logging.getLogger("convgen").setLevel(logging.ERROR)

    def row(*cells: object) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    kinds, totals = get_args(Kind), Counter[str]()
    print(f"onnx {onnx.__version__}\n")
    row("op", *kinds)
    row(*["---"] * (1 + len(kinds)))
    for op, cases in cases_by_op().items():
        if arguments.ops and op not in arguments.ops:
            continue
        outcomes = {case.name: run_case(case, arguments.device) for case in cases}
        counts = Counter(outcome.kind for outcome in outcomes.values())
        row(op, *(counts[kind] for kind in kinds))
        totals += counts
        for name, outcome in outcomes.items():
            if outcome.kind != "passed" and (outcome.kind != "refused" or arguments.reasons):
                print(f"{outcome.kind}: {name}: {outcome.detail}", file=sys.stderr)
    row("all", *(totals[kind] for kind in kinds))
    sys.exit(1 if totals["wrong"] else 0)


if __name__ == "__main__":
    main()
