"""The layer suite, layers.csv, as specs: convolution, bias and ReLU, channels-last."""

import csv
from collections import ChainMap
from pathlib import Path
from typing import Any

from convgen.frontends.spec.build import build_spec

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


def weight_gradient_of(row: Row, dtype: str = "float16", algorithm: str = "auto") -> dict[str, Any]:
    forward, window, dy = _with_gradient(row, dtype)
    sources = ["x", "dy"] if row["op"] == "conv" else ["dy", "x"]
    layer = {"name": "layer", "op": "conv_weight_grad", "from": sources, "algorithm": algorithm, **window}
    inputs = {"x": forward.pop("input"), "dy": dy}
    return {**forward, "inputs": inputs, "layers": [layer]}


def input_gradient_of(row: Row, dtype: str = "float16", algorithm: str = "auto") -> dict[str, Any]:
    forward, window, dy = _with_gradient(row, dtype)
    _, channels, *sizes = forward["input"]
    layer = {"name": "layer", "op": "conv", "out_channels": channels, "bias": False, "algorithm": algorithm}
    if row["op"] == "conv":
        # The cells at the end that no window met.
        axes = zip(
            sizes,
            dy[2:],
            *(window[key] for key in ("kernel_size", "stride", "dilation", "padding")),
            strict=True,
        )
        unmet = [size + sum(pair) - (n - 1) * s - (k - 1) * d - 1 for size, n, k, s, d, pair in axes]
        layer |= {"op": "conv_transpose", "output_padding": unmet}
    return {**forward, "input": dy, "layers": [layer | window]}


def _with_gradient(row: Row, dtype: str) -> tuple[dict[str, Any], dict[str, Any], list[int]]:
    """The row's spec, its window's keys with the padding in pairs, and the shape of its output."""
    forward = spec_of(row, dtype)
    window = {
        key: forward["layers"][0][key] for key in ("kernel_size", "stride", "dilation", "padding", "groups")
    }
    if window["padding"] == "causal":
        window["padding"] = [[(window["kernel_size"][0] - 1) * window["dilation"][0], 0]]
    else:
        window["padding"] = [[each, each] for each in window["padding"]]
    return forward, window, list(build_spec(forward).graph["layer"].shape)


SPECS = {"output": spec_of, "weight": weight_gradient_of, "input": input_gradient_of}


def with_open_axes(spec: dict[str, Any]) -> dict[str, Any]:
    """Each spatial size of the input becomes a name, and its typical value."""
    if "inputs" in spec:
        own = {name: with_open_axes({"input": shape}) for name, shape in spec["inputs"].items()}
        sizes = {
            name: {f"{name}_{axis}": n for axis, n in each["sizes"].items()} for name, each in own.items()
        }
        inputs = {name: [*shape[:2], *sizes[name]] for name, shape in spec["inputs"].items()}
        return {**spec, "inputs": inputs, "sizes": dict(ChainMap(*sizes.values()))}
    batch, channels, *typical = spec["input"]
    names = ["depth", "height", "width"][-len(typical) :]
    return {**spec, "input": [batch, channels, *names], "sizes": dict(zip(names, typical, strict=True))}
