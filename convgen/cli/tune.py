from typing import Annotated

import typer

from convgen.api import read_model
from convgen.cli import options
from convgen.cli.printing import print_json, print_table, printable, progress_bar
from convgen.compiler.driver import spec_of
from convgen.compiler.tuning import read_for_update, tuning_path
from convgen.errors import SpecError
from convgen.measure.tune import Outcome
from convgen.measure.tuning_run import TuningRun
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
    path = tuning_path(model.folder, spec_of(model, dtype).graph.name)
    read_for_update(path)  # before any time is spent
    gpu = require_gpu(device, "tuning")
    target = target_named(arch) if arch else target_for(gpu)
    with progress_bar("compiling"):
        tuning = TuningRun(model, dtype, target)
    outcomes = tuning.run(gpu, seconds, progress_bar)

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
