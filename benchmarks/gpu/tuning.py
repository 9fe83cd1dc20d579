"""`tune`: how far is the cost model's choice from the best schedule that the time can find?"""

from statistics import geometric_mean

from benchmarks.first_contact import convolution_of
from benchmarks.gpu.run import Run, one_of_each_first
from benchmarks.layers import spec_of
from convgen.measure.tune import tune
from convgen.measure.worker import Worker

PARTS = {"tuning": []}


def main(run: Run) -> bool:
    done = {outcome["layer"] for outcome in run.results["tuning"]}
    wanted = [row for row in run.rows if run.wants(row["name"], row["family"]) and row["name"] not in done]
    firsts, rest = one_of_each_first(wanted, lambda row: row["family"])
    rows = firsts + rest
    pieces = [convolution_of(spec_of(row), run.target) for row in rows]
    with Worker() as worker:
        outcomes = tune(
            pieces, run.gpu, 0.85 * run.left(), worker, run.results.left_out, run.options.row_seconds
        )
        for row, outcome in zip(rows, outcomes, strict=True):
            name = row["name"]
            entry = outcome.entry and outcome.entry.model_dump(mode="json", exclude={"task"})
            run.results.put(
                "tuning", [*run.results["tuning"], {**vars(outcome), "layer": name, "entry": entry}]
            )
            print(f"{name}: {outcome.timed} of {outcome.offered} timed", flush=True)
            for family, cause in outcome.faulty.items():
                run.leave_out([family], f"{name}: {cause}")
            try:
                run.left()
            except TimeoutError:
                break

    distances = {}
    for outcome in run.results["tuning"]:
        if (entry := outcome["entry"]) and entry["untuned_us"]:
            distances[outcome["layer"]] = entry["untuned_us"] / entry["us"]
        for rejection in outcome["rejected"]:
            print(f"FAILED {outcome['layer']}: {rejection}")
    if distances:
        worst = max(distances, key=distances.__getitem__)
        print(
            f"\n{run.gpu.card}: the cost model's choice takes {geometric_mean(distances.values()):.2f}x "
            f"the best, as a geometric mean over {len(distances)} rows, "
            f"and at worst {distances[worst]:.2f}x ({worst})"
        )
    return any(outcome["rejected"] for outcome in run.results["tuning"])
