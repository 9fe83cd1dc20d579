"""The layer suite, layers.csv, as specs: convolution, bias and ReLU, channels-last."""

import csv
from pathlib import Path
from typing import Any

Row = dict[str, str]
SUITE = Path(__file__).with_name("layers.csv")


def rows(path: Path = SUITE) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def spec_of(row: Row, dtype: str = "float16", algorithm: str = "auto") -> dict[str, Any]:
    def sizes(column: str) -> list[int]:
        return [int(size) for size in row[column].split("x")]

    layer = {
        "name": "layer",
        "op": row["op"],
        "out_channels": int(row["out_channels"]),
        "kernel_size": sizes("kernel"),
        "stride": sizes("stride"),
        "dilation": sizes("dilation"),
        "padding": "causal" if row["padding"] == "causal" else sizes("padding"),
        "groups": int(row["groups"]),
        "activation": "relu",
        "algorithm": algorithm,
    }
    if row["op"] == "conv_transpose":
        layer["output_padding"] = sizes("output_padding")
    return {
        "name": row["name"],
        "input": [int(row["batch"]), int(row["in_channels"]), *sizes("input")],
        "dtype": dtype,
        "layout": "channels_last",
        "layers": [layer],
    }


def with_open_axes(spec: dict[str, Any]) -> dict[str, Any]:
    """Each spatial size of the input becomes a name, and its typical value."""
    batch, channels, *sizes = spec["input"]
    names = ["depth", "height", "width"][-len(sizes) :]
    return {**spec, "input": [batch, channels, *names], "sizes": dict(zip(names, sizes, strict=True))}
