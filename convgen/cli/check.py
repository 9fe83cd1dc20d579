from dataclasses import asdict
from typing import Annotated

import typer

from convgen.cli import options
from convgen.cli.nets import open_net
from convgen.cli.printing import print_json, print_table, progress_bar


def command(
    source: options.Source,
    weights: options.Weights = None,
    arch: options.Arch = None,
    dtype: options.DType = None,
    input_shape: options.InputShape = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Check at another batch than the spec's.")] = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Run the kernels against the float64 oracle, element by element. Weights not given are seeded."""
    net = open_net(source, weights, device, arch, dtype, input_shape)
    with progress_bar("checking", len(net.program.groups)) as advance:
        report = net.check(batch=batch, progress=advance)
    if json:
        print_json({"ok": report.ok, "verdict": report.verdict, **asdict(report)})
    else:
        rows = [("ok" if g.ok else "FAILED", g.name, g.family, g.detail) for g in report.groups]
        print_table(("", "group", "kernel", "result"), rows)
        print(report.verdict)
    if not report.ok:
        raise typer.Exit(1)
