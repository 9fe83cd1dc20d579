"""Each architecture is compiled whole, as a module and through ONNX, and run in the emulator against PyTorch.

    python -m benchmarks.zoo [NAME ...] [--start NAME] [--through module|torchscript|dynamo] [--oracle]

It needs the `zoo` extra. The error is the largest of any element, as a share of its output's largest.
A filter matters if scrambling it would move the result by more than the tolerance.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator

from benchmarks.zoo import SMALL
from benchmarks.zoo.agreement import TOLERANCES, by_oracle, compiled, error_of, exported
from benchmarks.zoo.seeding import example, influences, responsive
from convgen.errors import SpecError

ROUTES = ("module", "torchscript", "dynamo")
ARCHS = ("sm_80", "sm_90")


def rows(name: str, arguments: argparse.Namespace) -> Iterator[tuple[str, str, str, str]]:
    """The route, the arch, the verdict and its grounds. Unless one is given, the archs take turns."""
    entry = SMALL[name]
    tolerance = TOLERANCES["float32" if arguments.oracle else entry.dtype]
    try:
        module, inputs = responsive(entry), example(entry)
        shares = influences(module, inputs).values()
    except Exception as error:
        yield "PyTorch", "", "FAILED", _summary(error)
        return
    shown = f"{sum(share > tolerance for share in shares)} of {len(shares)} filters matter"
    routes = [*(arguments.through or ROUTES[:2])]
    for route in routes:
        arch = arguments.arch or ARCHS[(list(SMALL).index(name) + (route != "module")) % 2]
        arch = "oracle" if arguments.oracle else arch
        try:
            source = module if route == "module" else exported(module, inputs, route)
        except Exception as error:
            yield route, arch, "not exported", _summary(error)
            if route == "torchscript" and not arguments.through:
                routes.append("dynamo")  # which is far slower, but knows more ops
            continue
        try:
            if arguments.oracle:
                results = by_oracle(source, entry, inputs)
            else:
                results = compiled(source, entry, arch)(*inputs)
            share = error_of(results, module, inputs)
        except Exception as error:
            yield route, arch, "refused" if isinstance(error, SpecError) else "FAILED", _summary(error)
        else:
            yield route, arch, "agrees" if share <= tolerance else "FAILED", f"error {share:.1e}; {shown}"


def _summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(SMALL))
    parser.add_argument("--start", metavar="NAME", help="leave out those before it, to resume a run")
    parser.add_argument(
        "--through", action="append", choices=ROUTES, help="default: module, and an exporter that can"
    )
    parser.add_argument("--arch", help="default: sm_80 and sm_90 in turn")
    parser.add_argument("--oracle", action="store_true", help="evaluate the imported spec, and run no kernel")
    arguments = parser.parse_args()
    names, start = arguments.names, arguments.start or arguments.names[0]
    if unknown := (set(names) - set(SMALL)) or ({start} - set(names)):
        parser.error(f"{min(unknown)!r} is not among {', '.join(SMALL)}")
    totals: Counter[tuple[str, str]] = Counter()
    for name in names[names.index(start) :]:
        for route, arch, verdict, grounds in rows(name, arguments):
            print(f"| {name} | {route} | {arch} | {verdict} | {grounds} |", flush=True)
            totals[route, verdict] += 1
    print(*(f"{route}: {count} {verdict}" for (route, verdict), count in sorted(totals.items())), sep="\n")
    return int(any(verdict == "FAILED" for _, verdict in totals))


if __name__ == "__main__":
    sys.exit(main())
