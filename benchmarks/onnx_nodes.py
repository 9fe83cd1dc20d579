"""ONNX's own node tests, through the generated kernels: `python -m benchmarks.onnx_nodes [OP ...]`.

A case passes, or is refused with an error that names the cause. The exit status is 1 if any is wrong.
"""

import argparse
import logging
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase as Case
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import convgen
from convgen.frontends.onnx.definitions import is_defined
from convgen.frontends.onnx.folding import FOLDABLE
from convgen.frontends.onnx.node import CONVERTERS

EXPANDED = "functions, expanded"
# Every input of these is fed when the net is called. Of other ops, all but the first are bound as weights.
ALL_INPUTS_FED = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Sum",
    "Mean",
    "Concat",
    "MatMul",
    "PRelu",
    "Pow",
    "Max",
    "Min",
    "Mod",
}
ALL_INPUTS_FED |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Where"}


@dataclass(frozen=True)
class Outcome:
    kind: Literal["passed", "refused", "wrong"]
    detail: str = ""


def cases_by_op() -> dict[str, list[Case]]:
    """Those of the ops that convgen takes or ONNX defines, and the functions that are spelt out in those."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    found = defaultdict(list)
    for case in cases:
        ops = [node.op_type for node in case.model.graph.node]
        is_taken = ops[0] in CONVERTERS or is_defined(
            case.model.graph.node[0], onnx.defs.onnx_opset_version()
        )
        if "_expanded" not in case.name and is_taken and len(ops) == 1:
            found[ops[0]].append(case)
        elif "_expanded" in case.name and set(ops) <= {"Constant", *CONVERTERS, *FOLDABLE}:
            found[EXPANDED].append(case)
    return dict(sorted(found.items()))


def run_case(case: Case, device: str = "emulator") -> Outcome:
    graph, ((inputs, expected),) = case.model.graph, case.data_sets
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
    # A net gives a scalar as one element.
    wanted = [np.atleast_1d(_array(value)) for value in expected]
    try:
        Runner.assert_similar_outputs(wanted, results, case.rtol, case.atol)
    except AssertionError as error:
        return Outcome("wrong", " ".join(str(error).split()))
    return Outcome("passed")


def _array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--reasons", action="store_true", help="print why each case was refused")
    arguments = parser.parse_args()
    logging.getLogger("convgen").setLevel(logging.ERROR)

    totals: Counter[str] = Counter()
    print(f"onnx {onnx.__version__}\n\n| op | passed | refused | wrong |\n| --- | --- | --- | --- |")
    for op, cases in cases_by_op().items():
        if arguments.ops and op not in arguments.ops:
            continue
        outcomes = {case.name: run_case(case, arguments.device) for case in cases}
        counts = Counter(outcome.kind for outcome in outcomes.values())
        print(f"| {op} | {counts['passed']} | {counts['refused']} | {counts['wrong']} |", flush=True)
        totals += counts
        for name, outcome in outcomes.items():
            if outcome.kind == "wrong" or (outcome.kind == "refused" and arguments.reasons):
                print(f"{outcome.kind}: {name}: {outcome.detail}", file=sys.stderr)
    print(f"| all | {totals['passed']} | {totals['refused']} | {totals['wrong']} |")
    sys.exit(1 if totals["wrong"] else 0)


if __name__ == "__main__":
    main()
