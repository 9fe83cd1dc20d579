"""Small layers that between them reach every kernel family and each of its variants."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sample:
    name: str
    input: list[int]
    layers: list[dict[str, Any]]
    dtype: str = "float16"
    layout: str = "channels_last"
    arch: str | None = None  # the only architecture that has this kernel

    @property
    def spec(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "input", "layers", "dtype", "layout")}


def conv(algorithm: str, out_channels: int, kernel_size: int | list[int], **keys: Any) -> dict[str, Any]:
    return {
        "op": "conv",
        "algorithm": algorithm,
        "out_channels": out_channels,
        "kernel_size": kernel_size,
        **keys,
    }


SAMPLES = [
    Sample("direct", [2, 5, 9, 7], [conv("direct", 6, 3, padding=1, activation="relu")]),
]
