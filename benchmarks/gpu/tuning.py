"""`tune`: how far is the cost model's choice from the best schedule that the time can find?"""

from statistics import geometric_mean

from benchmarks.gpu.run import Run, one_of_each_first
from benchmarks.layers import spec_of
from convgen.api import read_model
from convgen.compiler.driver import spec_of as spec_of_model
from convgen.compiler.lowering.lower import pieces_of
from convgen.measure.trial import convolutions
from convgen.measure.tune import tune
from convgen.measure.worker import Worker

PARTS = {"tuning": []}


def main(run: Run) -> bool:
    done = {outcome["layer"] for outcome in run.results["tuning"]}
    wanted = [row for row in run.rows if run.wants(row["name"], row["family"]) and row["name"] not in done]
    firsts, rest = one_of_each_first(wanted, lambda row: row["family"])
    graphs = [spec_of_model(read_model(spec_of(row))).graph for row in firsts + rest]
    pieces = [convolutions(pieces_of(graph, run.target))[0] for graph in graphs]
    with Worker() as worker:
        outcomes = tune(
            pieces, run.gpu, 0.85 * run.left(), worker, run.results.left_out, run.options.row_seconds
        )
        for graph, outcome in zip(graphs, outcomes, strict=True):
            entry = outcome.entry and outcome.entry.model_dump(mode="json", exclude={"task"})
            run.results.put(
                "tuning", [*run.results["tuning"], {**vars(outcome), "layer": graph.name, "entry": entry}]
            )
            print(f"{graph.name}: {outcome.timed} of {outcome.offered} timed", flush=True)
            for family, cause in outcome.faulty.items():
                run.leave_out([family], f"{graph.name}: {cause}")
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
