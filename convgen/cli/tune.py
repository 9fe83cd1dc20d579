import time
from typing import Annotated

import typer

from convgen.api import read_model
from convgen.cli import options
from convgen.cli.printing import print_json, print_table, printable, progress_bar
from convgen.compiler.driver import lower_model, spec_of
from convgen.compiler.lowering.lower import pieces_of
from convgen.compiler.tuning import TaskKey, add_entry, key_of, read_for_update, tuning_path
from convgen.errors import SpecError
from convgen.measure.tune import Outcome, tunable, tune
from convgen.measure.worker import Worker
from convgen.program.target import target_named
from convgen.runtime.gpu.fitting import target_for
from convgen.runtime.selection import require_gpu


def command(
    source: Annotated[str, typer.Argument(help="A .toml spec or an .onnx model.")],
    seconds: Annotated[float, typer.Option(min=0, help="The time budget for the whole net.")] = 120,
    arch: options.Arch = None,
    dtype: options.DType = None,
    layout: options.Layout = None,
    input_shape: options.InputShape = None,
    size: options.Size = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Time schedules and fusions on a GPU, and save the best beside the spec as NAME.tuning.json."""
    shapes, sizes = options.input_shapes(input_shape), options.named_sizes(size)
    model = read_model(source, shapes, sizes=sizes).with_layout(layout)
    if model.folder is None or model.is_generated:
        raise SpecError(
            f"{source} has its schedules built in; tune the spec that it came from, and build again"
        )
    graph = spec_of(model, dtype).graph
    path = tuning_path(model.folder, graph.name)
    read_for_update(path)  # before any time is spent
    gpu = require_gpu(device, "tuning")
    target = target_named(arch) if arch else target_for(gpu)
    with progress_bar("compiling"):
        in_use = lower_model(model, dtype, target).pieces
        pieces = tunable([*pieces_of(graph, target), *pieces_of(graph, target, fusing="nearly"), *in_use])
    outcomes, tried, deadline = list[Outcome](), set[TaskKey](), time.monotonic() + seconds
    with Worker() as worker:
        while pieces:
            faulty = {kernel for outcome in outcomes for kernel in outcome.faulty}
            search = tune(
                pieces, gpu, deadline - time.monotonic(), worker, faulty, known=read_for_update(path)
            )
            with progress_bar("tuning", len(pieces)) as advance:
                for outcome in search:
                    outcomes.append(outcome)
                    if outcome.entry:  # each time, so that an interrupted run keeps what it found
                        add_entry(path, outcome.entry)
                    advance(outcome)
            # A group that is taken apart can leave room for a fusion that only an estimate speaks for.
            tried |= {key_of(piece.task) for piece in pieces}
            in_use = lower_model(model, dtype, target).pieces
            pieces = [piece for piece in tunable(in_use) if key_of(piece.task) not in tried]

    saved = any(outcome.entry for outcome in outcomes)
    if json:
        layers = [{**vars(o), "entry": o.entry and o.entry.model_dump()} for o in outcomes]
        print_json({"card": gpu.card, "file": str(path) if saved else None, "layers": layers})
    else:
        headings = ("layer", "timed", "untuned us", "best us", "apart us", "kernel")
        print_table(headings, map(_cells, outcomes), right=headings[1:5])
        for outcome in outcomes:
            for rejection in outcome.rejected:
                print(printable(f"rejected for {outcome.layer!r}: {rejection}"))
        print(f"timed on {gpu.card}; " + (f"wrote {path} for {target.name}" if saved else "nothing to save"))
    if not all(outcome.entry for outcome in outcomes):
        raise typer.Exit(1)


def _cells(outcome: Outcome) -> tuple[object, ...]:
    counts, entry = f"{outcome.timed} of {outcome.offered}", outcome.entry
    if entry is None:
        return outcome.layer, counts, "-", "-", "-", "FAILED"
    schedule = ", ".join(f"{name} {value}" for name, value in entry.schedule.items())
    kernel = f"{entry.family} {schedule}".strip()
    return outcome.layer, counts, entry.untuned_us or "-", entry.us, entry.apart_us or "-", kernel
