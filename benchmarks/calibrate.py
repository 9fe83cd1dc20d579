"""Fit the cost model to timings, and report its error on the rows that it was not fitted to.

    python -m benchmarks.calibrate [TIMINGS] [--write]

TIMINGS is a recorded run from benchmarks/results/, or a CSV of an H100's matrix products with the columns
m, n, k and us. With neither, such products are downloaded (see library_timings.py). No GPU is used.
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks import layers, library_timings
from convgen.base.files import write_whole
from convgen.compiler.lowering.choice import offered
from convgen.compiler.lowering.lower import pieces_of
from convgen.frontends.spec.build import build_spec
from convgen.kernels.core.cost import Work, estimate_us
from convgen.kernels.core.task import Task
from convgen.kernels.gemm.wgmma.family import Wgmma
from convgen.program.target import CALIBRATIONS, TARGETS, Calibration, Target, target_named

# Where a fit starts, and the range that is physically believable.
FITTED = {
    "launch_us": (1.5, 0.5, 6),
    "round_trip_us": (0.6, 0.4, 1.5),
    "matrix_share": (0.8, 0.3, 1),
    "memory_share": (0.9, 0.3, 1),
    "l2_speedup": (2.5, 1, 2.9),
    "overlap": (3, 1.5, 5),
}
CONTENDERS = 4  # of a row's candidates, that a round of the fit looks at


@dataclass(frozen=True)
class Timing:
    us: float
    candidates: Sequence[Sequence[Work]]  # the time is that of the best

    def ratio(self, target: Target) -> float:
        return min(estimate_us(target, each) for each in self.candidates) / self.us

    def contenders(self, target: Target) -> "Timing":
        return Timing(
            self.us, sorted(self.candidates, key=lambda each: estimate_us(target, each))[:CONTENDERS]
        )


def of_products(rows: Sequence[library_timings.Product], target: Target) -> Iterator[Timing]:
    """A library picks its best tiling, and so does the model."""
    family = Wgmma()
    for m, n, k, us in rows:
        layer = {"op": "linear", "out_features": n, "bias": False}
        task = _task({"input": [m, k], "dtype": "bfloat16", "layers": [layer]}, target)
        yield Timing(us, [family.work(task, schedule) for schedule in family.schedules(task)])


def of_run(run: dict[str, Any], target: Target) -> Iterator[Timing]:
    """Each row of the layer suite, on the kernel and the schedule that were timed."""
    suite = {row["name"]: row for row in layers.rows()}
    for table, dtype in (("layers", "float16"), ("float32", "float32")):
        for row in run.get(table, []):
            if row["convgen_us"] and row["schedule"] and row["name"] in suite:
                task = _task(layers.spec_of(suite[row["name"]], dtype), target)
                if choice := offered(task, row["families"][0], row["schedule"]):
                    yield Timing(row["convgen_us"], [choice.family.work(task, choice.schedule)])


def fit(timings: Sequence[Timing], target: Target, source: str) -> Target:
    """Least squares of the ratios' logarithms, in which outliers count less."""
    start, least, most = map(np.array, zip(*FITTED.values(), strict=True))

    def with_values(values: Sequence[float]) -> Target:
        return replace(
            target,
            calibration=Calibration(**dict(zip(FITTED, map(float, values), strict=True)), source=source),
        )

    def errors(values: Sequence[float], rows: Sequence[Timing]) -> Any:
        tried = with_values(values)
        return np.log([row.ratio(tried) for row in rows])

    values = start
    for _ in range(2):  # other constants bring other candidates to the front
        rows = [timing.contenders(with_values(values)) for timing in timings]
        values = least_squares(
            errors,
            values,
            bounds=(least, most),
            x_scale=start,
            loss="soft_l1",
            f_scale=0.1,
            ftol=1e-3,
            args=(rows,),
        ).x
    return with_values([float(f"{value:.3g}") for value in values])


def spread(timings: Sequence[Timing], target: Target) -> str:
    ratios = np.array([timing.ratio(target) for timing in timings])
    low, median, high = np.percentile(ratios, [10, 50, 90])
    errors = abs(ratios - 1)
    return (
        f"{len(ratios)} rows: estimate / time has a median of {median:.2f}, "
        f"and 80% lie from {low:.2f} to {high:.2f}; "
        f"the median error is {np.median(errors):.0%}, and the worst {errors.max():.0%}"
    )


def _task(spec: dict[str, Any], target: Target) -> Task[Any]:
    (piece,) = pieces_of(build_spec(spec).graph, target)
    return piece.task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("timings", nargs="?", type=Path, metavar="TIMINGS")
    parser.add_argument("--arch", default="sm_90", choices=TARGETS, help="of a recorded run's card")
    parser.add_argument("--write", action="store_true", help=f"store the fit in {CALIBRATIONS.name}")
    options = parser.parse_args()

    target, path = target_named(options.arch), options.timings
    if path and path.suffix == ".json":
        run = json.loads(path.read_text())
        timings, source = list(of_run(run, target)), f"convgen's layer suite on {run['card']}"
    elif target.name != "sm_90":
        parser.error("the matrix products were timed on an H100, which is sm_90")
    else:
        rows = library_timings.read(path) if path else library_timings.download()
        timings, source = list(of_products(rows, target)), "a library's matrix products on an H100 SXM"
    if len(timings) < 4 * len(FITTED):
        parser.error(f"{len(timings)} timed rows are too few to fit {len(FITTED)} constants to half of them")

    random.Random(0).shuffle(timings)
    taught, held_out = timings[::2], timings[1::2]
    fitted = fit(taught, target, source)
    print(f"as stored, {spread(held_out, target)}\n{fitted.calibration}")
    print(f"fitted to {spread(taught, fitted)}\nheld out, {spread(held_out, fitted)}")
    if options.write:
        stored = json.loads(CALIBRATIONS.read_text()) | {target.name: asdict(fitted.calibration)}
        write_whole(CALIBRATIONS, (json.dumps(stored, indent=1) + "\n").encode())


if __name__ == "__main__":
    main()
