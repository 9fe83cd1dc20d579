from dataclasses import asdict
from typing import Annotated

import typer

from convgen.check import sizes_to_try
from convgen.cli import options
from convgen.cli.nets import open_net
from convgen.cli.pictures import Picture
from convgen.cli.printing import print_json, print_table, progress_bar
from convgen.cli.run_files import input_paths, read_input
from convgen.errors import SpecError


def command(
    source: options.Source,
    weights: options.Weights = None,
    input: Annotated[
        list[str] | None,
        typer.Option("--input", "-i", help="Your own input, as `run` takes it. An overflow on it fails."),
    ] = None,
    arch: options.Arch = None,
    dtype: options.DType = None,
    layout: options.Layout = None,
    input_shape: options.InputShape = None,
    size: options.Size = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Check at another batch than the spec's.")] = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Run the kernels against the float64 oracle, element by element. Weights not given are seeded."""
    with progress_bar("compiling"):
        net = open_net(source, weights, device, options.Overrides(arch, dtype, layout, input_shape, size))
        _ = net.binary  # or else its first use would compile it
    if input and batch:
        raise SpecError("--batch is the size of the seeded inputs; give it or --input")
    paths = input_paths(net, input) if input else {}
    given = (read_input(net, name, paths[name]) for name in net.program.inputs if name in paths)
    arrays = [each.tensor if isinstance(each, Picture) else each for each in given]
    sizes = 1 if arrays else len(sizes_to_try(net.program))
    with progress_bar("checking", 2 * sizes * len(net.program.groups)) as advance:
        report = net.check(*arrays, batch=batch, progress=advance)
    if json:
        print_json({"ok": report.ok, "verdict": report.verdict, **asdict(report)})
    else:
        rows = [("ok" if g.ok else "FAILED", g.name, g.family, g.detail) for g in report.groups]
        print_table(("", "group", "kernel", "result"), rows)
        print(report.verdict)
    if not report.ok:
        raise typer.Exit(1)
