"""How evenly `wgmma` loads an H100's SMs, on the suite's compute-bound rows. Steps are counted, not timed.

    python -m benchmarks.waves [ROW ...]

*Busy* is all blocks' steps, over the busiest block's times the SMs. Each row is compiled for its own batch
and for 32, with the best schedule that takes whole tiles, with the best that shares them, and as chosen.
A second table gives the share of a batch-1 row's weights that load before the kernel ahead has ended.
"""

import sys
from typing import Any

from benchmarks import layers
from benchmarks.fusion import print_head, print_row
from convgen.compiler.lowering.lower import pieces_of
from convgen.compiler.lowering.ranking import Bid, ranked
from convgen.frontends.spec.build import build_spec
from convgen.kernels.core import cost, traffic
from convgen.kernels.core.task import Task
from convgen.kernels.gemm.wgmma.family import Wgmma
from convgen.kernels.gemm.wgmma.product import problem_of
from convgen.kernels.gemm.wgmma.tiling import WgmmaSchedule, division_of, footprint
from convgen.program.target import TARGETS

H100 = TARGETS["sm_90"]


def task_of(row: layers.Row) -> Task[Any]:
    (piece,) = pieces_of(build_spec(layers.spec_of(row)).graph, H100)
    return piece.task


def is_compute_bound(task: Task[Any]) -> bool:
    return cost.floor_us(task) > traffic.least_bytes(task) / (H100.memory_gb_per_s * 1e3)


def shares(task: Task[Any], bid: Bid) -> tuple[float, float]:
    """Of the time for which SMs are busy, and of the steps that are skipped."""
    assert isinstance(bid.schedule, WgmmaSchedule)
    product = problem_of(task)
    division = division_of(product, bid.schedule)
    steps, planned = division.steps_by_block, product.steps(bid.schedule.tile_depth) / len(product.phases)
    return steps.sum() / (steps.max() * H100.sm_count), 1 - steps.sum() / (division.tiles * planned)


def early_share(task: Task[Any]) -> float:
    schedule, product = ranked(task, Wgmma())[0].schedule, problem_of(task)
    assert isinstance(schedule, WgmmaSchedule)
    steps = division_of(product, schedule).steps_by_block
    return float(steps.clip(max=footprint(product, schedule).stages).sum() / steps.sum())


def main() -> None:
    rows = [row for row in layers.rows() if not sys.argv[1:] or row["name"] in sys.argv[1:]]
    print_head("row", "batch", "whole: busy, estimated us", "shared: busy, estimated us", "chosen", "skipped")
    for row in rows:
        for batch in dict.fromkeys([row["batch"], "32"]):
            task = task_of(row | {"batch": batch})
            if Wgmma().declines(task) or not is_compute_bound(task):
                continue
            bids = ranked(task, Wgmma())
            best = {vars(bid.schedule)["splits"] > 1: bid for bid in reversed(bids)}
            cells = (
                f"{shares(task, best[shared])[0]:.0%}, {best[shared].us:.1f}" if shared in best else ""
                for shared in (False, True)
            )
            print_row(row["name"], batch, *cells, *(f"{share:.0%}" for share in shares(task, bids[0])))
    print()
    print_head("row", "early weights")
    for row in rows:
        if row["family"] == "batch1" and not Wgmma().declines(task := task_of(row)):
            print_row(row["name"], f"{early_share(task):.0%}")


if __name__ == "__main__":
    main()
