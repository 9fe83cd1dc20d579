"""A small spec for one kernel, and shorthands for its layers."""

from dataclasses import dataclass
from typing import Any

from benchmarks.layers import with_open_axes
from convgen.compiler.lowering.lower import Compilation, lower
from convgen.frontends.spec.build import build_spec
from convgen.program.target import target_named


@dataclass(frozen=True)
class Sample:
    name: str
    input: list[int]
    layers: list[dict[str, Any]]
    dtype: str = "float16"
    layout: str = "channels_last"
    arch: str | None = None  # the only architecture that has this kernel
    named: bool = False  # its spatial sizes are only the typical ones

    @property
    def spec(self) -> dict[str, Any]:
        spec = {key: getattr(self, key) for key in ("name", "input", "layers", "dtype", "layout")}
        return with_open_axes(spec) if self.named else spec

    def lowered(self, arch: str | None = None) -> Compilation:
        return lower(build_spec(self.spec), target_named(arch or self.arch or "sm_80"), fusing="most")


def conv(algorithm: str, out_channels: int, kernel_size: int | list[int], **keys: Any) -> dict[str, Any]:
    return {
        "op": "conv",
        "algorithm": algorithm,
        "out_channels": out_channels,
        "kernel_size": kernel_size,
        **keys,
    }


def weight_gradient(family: str, outputs: int, kernel_size: int, **keys: Any) -> list[dict[str, Any]]:
    """A convolution's own output stands for its `dy`."""
    gradient = {"op": "conv_weight_grad", "from": ["input", "0"], "algorithm": f"wgrad_{family}"}
    return [conv("direct", outputs, kernel_size, **keys), {**gradient, "kernel_size": kernel_size, **keys}]


def attention(*mask: str, **keys: Any) -> dict[str, Any]:
    """Of the input with itself. A low scale keeps each query from seeing only its own key."""
    return {"op": "attention", "from": ["input", "input", "input", *mask], "scale": 0.05, **keys}


def filtered_by_itself(op: str, shape: list[int], **keys: Any) -> list[dict[str, Any]]:
    return [{"op": "reshape", "shape": shape}, {"op": op, "from": ["input", "0"], **keys}]


def quantize(name: str, dtype: str = "int8", **keys: Any) -> dict[str, Any]:
    return {"op": "quantize", "name": name, "dtype": dtype, **keys}


def dequantize(source: str, name: str) -> dict[str, Any]:
    return {"op": "dequantize", "name": name, "from": source, "weights": source}


def in_eight_bits(
    product: dict[str, Any], source: str = "x", name: str = "y", dtype: str = "int8"
) -> list[dict[str, Any]]:
    """Between a `dequantize` and a `quantize`. The source "x" is the sample's input, quantized."""
    stored = {"weight_dtype": dtype, "weight_zero_point": dtype == "uint8"}
    first = [quantize("x", dtype)] if (source, name) == ("x", "y") else []
    return [*first, dequantize(source, f"{name}_input"), product | stored, quantize(name, dtype)]


def added(first: str, second: str) -> list[dict[str, Any]]:
    total = {"op": "add", "from": ["left", "right"], "activation": "relu"}
    return [dequantize(first, "left"), dequantize(second, "right"), total, quantize("sum")]


def projected(family: str) -> list[dict[str, Any]]:
    shortcut = in_eight_bits(conv(family, 64, 1, stride=2))
    return [*shortcut, *in_eight_bits(conv(family, 64, 3, stride=2, padding=1), name="z"), *added("y", "z")]
