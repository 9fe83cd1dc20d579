from dataclasses import astuple
from pathlib import Path
from typing import Annotated

import typer

from convgen.api import load
from convgen.base.files import write_whole
from convgen.cli import options
from convgen.cli.nets import is_folder_as_built, plan_net
from convgen.cli.printing import print_json, print_table, progress_bar
from convgen.errors import SpecError
from convgen.explain.page import page
from convgen.explain.report import Explanation, GroupReport, explain, short
from convgen.ir.shapes import show
from convgen.kernels.core.family import schedule_text
from convgen.program.target import target_named
from convgen.runtime.selection import EMULATOR


def command(
    source: options.Source,
    html: Annotated[
        Path | None, typer.Option("--html", help="Write a self-contained page to this file.")
    ] = None,
    arch: options.Arch = None,
    dtype: options.DType = None,
    layout: options.Layout = None,
    input_shape: options.InputShape = None,
    size: options.Size = None,
    json: options.Json = False,
) -> None:
    """Show each layer's shape, cost and receptive field, and each kernel with its reason. Needs no GPU."""
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise SpecError(f"--html {html}: name a file that ends in .html")
    overrides = options.Overrides(arch, dtype, layout, input_shape, size)
    as_built = is_folder_as_built(source, overrides)
    with progress_bar("compiling"):
        net = load(source, device=EMULATOR) if as_built else plan_net(source, None, overrides)
        explanation = explain(net.compilation, net.binary, net.provenance.tuning)
    if html:
        write_whole(html, page(explanation, net.compilation).encode())
    if json:
        print_json(explanation.as_dict())
    elif html:
        print(f"wrote {html}")
    else:
        _print(explanation)


def _print(net: Explanation) -> None:
    counts = ("parameters", "multiply-adds", "least bytes")
    print_table(
        ("layer", "op", "shape", *counts, "receptive field", "group"),
        [
            (
                layer.name,
                layer.op,
                show(layer.named_shape),
                *(short(n) if n else "" for n in (layer.parameters, layer.multiply_adds, layer.least_bytes)),
                layer.receptive_field or "",
                "" if layer.group is None else layer.group,
            )
            for layer in net.layers
        ],
        right=(*counts, "group"),
    )
    print()
    resources = ("blocks", "threads", "registers", "shared bytes", "tensor bytes", "L2 bytes", "estimated us")
    print_table(
        ("group", "kernel", "schedule", *resources, "why"),
        [
            (
                index,
                group.family,
                schedule_text(group.schedule),
                *(kernel.blocks, kernel.threads, kernel.registers, kernel.shared_bytes),
                *(_figures(group) if place == 0 else ("", "", "")),
                group.reason,
            )
            for index, group in enumerate(net.groups)
            for place, kernel in enumerate(group.kernels)
        ],
        right=("group", *resources),
    )
    if net.sizes:
        print()
        print_table(("each call must keep", ""), net.demands)
    if net.tuning:
        print(f"\n{net.tuning}")
        if net.tuning.unused:
            print_table(("entry", "layer", "why it is not used"), map(astuple, net.tuning.unused), ("entry",))
    print(
        f"\n{net.name}, {net.dtype} for {net.arch}, at {net.setting}: "
        f"{net.parameters:,} parameters, {net.multiply_adds:,} multiply-adds, "
        f"{net.workspace_bytes:,} bytes of workspace"
    )
    if net.estimated_us is not None:
        print(
            f"{net.tensor_bytes:,} tensor bytes, {net.l2_bytes:,} L2 bytes, "
            f"an estimated {net.estimated_us:,.1f} us on the {target_named(net.arch).card}"
        )


def _figures(group: GroupReport) -> tuple[str, str, str]:
    """Of all its kernels together."""
    if group.tensor_bytes is None or group.l2_bytes is None:
        return "", "", ""
    return short(group.tensor_bytes), short(group.l2_bytes), f"{group.estimated_us:.1f}"
