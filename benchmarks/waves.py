"""How evenly `wgmma` and `narrow` load an H100's SMs on the compute-bound rows. Steps are counted, not timed.

    python -m benchmarks.waves [ROW ...]

*Busy* is all blocks' steps, over the busiest block's times the SMs. Each row is compiled for its own batch
and for 32, with the best schedule of either family that takes whole tiles, with the best that shares them,
and as chosen. The last column is the chosen kernel's arithmetic for each of its `l2_bytes`.
A second table gives the share of a batch-1 row's weights that load before the kernel ahead has ended.
"""

import sys
from typing import Any

from benchmarks import layers
from benchmarks.fusion import print_head, print_row
from convgen.compiler.lowering.lower import pieces_of
from convgen.compiler.lowering.ranking import AnyFamily, Bid, ranked
from convgen.frontends.spec.build import build_spec
from convgen.ir.shapes import ceil_div
from convgen.kernels.conv.narrow.family import Narrow
from convgen.kernels.conv.narrow.patching import Patched, Patching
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


def bids_of(task: Task[Any]) -> list[Bid]:
    """Of both families, best first."""
    families: tuple[AnyFamily, ...] = (Wgmma(), Narrow())
    bids = (bid for family in families if not family.declines(task) for bid in ranked(task, family))
    return sorted(bids, key=lambda bid: bid.us)


def shares(task: Task[Any], bid: Bid) -> tuple[float, float]:
    """Of the time for which SMs are busy, and of the steps that are skipped."""
    if isinstance(bid.schedule, Patching):
        sharing = Patched(task, bid.schedule).sharing
        units = sharing.tiles * (sharing.units if sharing.shared_tiles else 1)
        return units / (ceil_div(units, sharing.blocks) * H100.sm_count), 0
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
    print_head(
        "row",
        "batch",
        "whole: busy, estimated us",
        "shared: busy, estimated us",
        "chosen",
        "busy",
        "skipped",
        "FLOP for each byte",
    )
    for row in rows:
        for batch in dict.fromkeys([row["batch"], "32"]):
            task = task_of(row | {"batch": batch})
            if Wgmma().declines(task) or not is_compute_bound(task):
                continue
            bids = bids_of(task)
            best = {vars(bid.schedule)["splits"] > 1: bid for bid in reversed(bids)}
            cells = (
                f"{shares(task, best[shared])[0]:.0%}, {best[shared].us:.1f}" if shared in best else ""
                for shared in (False, True)
            )
            _, family, schedule = bids[0]
            l2_bytes = sum(work.l2_bytes(H100) for work in family.work(task, schedule))
            chosen = (f"{share:.0%}" for share in shares(task, bids[0]))
            print_row(
                row["name"], batch, *cells, family.name, *chosen, round(2 * task.multiply_adds / l2_bytes)
            )
    print()
    print_head("row", "early weights")
    for row in rows:
        if row["family"] == "batch1" and not Wgmma().declines(task := task_of(row)):
            print_row(row["name"], f"{early_share(task):.0%}")


if __name__ == "__main__":
    main()
