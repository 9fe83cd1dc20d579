from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import Annotated

import typer

from convgen.cli import options
from convgen.cli.nets import open_net
from convgen.cli.printing import print_json, print_table, printable, progress_bar
from convgen.errors import Error
from convgen.measure import bench
from convgen.measure.ceilings import memory_rates, with_matrix_rates
from convgen.measure.worker import Worker
from convgen.runtime.selection import require_gpu

SECONDS = 600  # for one source


def command(
    sources: Annotated[list[str], typer.Argument(help="Specs, .onnx models or generated folders.")],
    arch: options.Arch = None,
    dtype: options.DType = None,
    layout: options.Layout = None,
    input_shape: options.InputShape = None,
    size: options.Size = None,
    device: options.Device = "auto",
    cudnn: Annotated[bool, typer.Option(help="Time PyTorch too, where it is installed for CUDA.")] = True,
    compiled: Annotated[bool, typer.Option("--torch-compile", help="Time torch.compile too.")] = False,
    groups: Annotated[bool, typer.Option("--groups", help="Print each group's time too.")] = False,
    json: options.Json = False,
) -> None:
    """Check, then time on a GPU with seeded weights, beside cuDNN where PyTorch is installed."""
    gpu = require_gpu(device, "timing")
    overrides, rows = options.Overrides(arch, dtype, layout, input_shape, size), []
    with Worker() as worker, progress_bar("timing", len(sources)) as advance:
        subjects = [bench.prepare(open_net(source, None, gpu.name, overrides)) for source in sources]
        call: bench.Call = partial(worker.call, SECONDS)
        pytorch, ceilings = cudnn and call(bench.has_pytorch), call(memory_rates, gpu.ordinal)
        if pytorch:
            ceilings = call(with_matrix_rates, gpu.ordinal, ceilings)
        ways = bench.EAGER + ("compiled",) * compiled
        for subject in subjects:
            try:
                alone = bench.measure(subject, ceilings, call)
                rows.append(bench.beside_pytorch(alone, subject, call, ways) if pytorch else alone)
            except Error as error:
                rows.append(bench.Measurement(subject.net.name, error=str(error)))
            advance(subject)
    if json:
        print_json({"card": gpu.card, "ceilings": asdict(ceilings), "layers": [asdict(row) for row in rows]})
    else:
        print(
            f"timed on {gpu.card}, in microseconds"
            + "; PyTorch for CUDA is not installed" * (cudnn != pytorch)
        )
        print_measurements(rows)
        for row in rows if groups else ():
            _print_groups(row)
    if any(row.error for row in rows):
        raise typer.Exit(1)


def _print_groups(row: bench.Measurement) -> None:
    def cells(launches: list[bench.KernelTime]) -> list[object]:
        first, us = launches[0], sum(launch.us for launch in launches)
        return [first.group, first.family, len(launches), f"{us:.1f}", ", ".join(first.layers)]

    groups = [cells(list(launches)) for _, launches in groupby(row.kernels, lambda launch: launch.group)]
    if groups:
        print_table([row.name, "kernel", "launches", "us", "layers"], groups, right=["launches", "us"])


def print_measurements(rows: Sequence[bench.Measurement]) -> None:
    columns = {
        "convgen": "convgen_us",
        "cuDNN": "cudnn_us",
        "speedup": "speedup",
        "bare": "bare_us",
        "torch.compile": "compiled_us",
        "TensorRT": "tensorrt_us",
        "direct": "direct_us",
        "floor": "floor_us",
        "TFLOP/s": "tflops",
    }
    shown = {heading: key for heading, key in columns.items() if any(getattr(row, key) for row in rows)}

    def cells(row: bench.Measurement) -> list[str]:
        figures = {key: getattr(row, key) for key in shown.values()}
        texts = [
            "-" if x is None else f"{x:.2f}x" if key == "speedup" else f"{x:.1f}"
            for key, x in figures.items()
        ]
        return [row.name, *texts, "FAILED" if row.error else ", ".join(row.families)]

    print_table(["", *shown, "kernels"], map(cells, rows), right=list(shown))
    for row in rows:
        if row.pytorch_refused and row.cudnn_us is None:
            print(f"{row.name} has no cuDNN time: {printable(next(iter(row.pytorch_refused.values())))}")
    for line in bench.summary(rows):
        print(printable(line))
