"""How a process grows as one net meets new input sizes: `python -m benchmarks.growth`. Linux, and no GPU.

The net is one 1x1 convolution with 4 MB of weights, whose stride leaves the emulator one pixel to compute.
"""

import gc
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import convgen
from convgen.measure.worker import Worker

CHANNELS, STRIDE = 1024, 128
MARKS = (16, 48, 96)
WAYS = ("spec", "module", "torch.compile")


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def net_from(way: str, torch: Any) -> Callable[[Any], Any]:
    module, shape = torch.nn.Conv2d(CHANNELS, CHANNELS, 1, STRIDE).requires_grad_(False), (1, CHANNELS, 1, 2)
    if way == "torch.compile":
        return torch.compile(module, backend="convgen", dynamic=True, options={"device": "emulator"})
    if way == "module":
        return convgen.compile(module, input=shape, device="emulator")
    layer = {"op": "conv", "name": "c", "out_channels": CHANNELS, "kernel_size": 1, "stride": STRIDE}
    weights = module.state_dict(prefix="c.")
    return convgen.compile({"input": shape, "layers": [layer]}, weights, device="emulator")


def growth(way: str) -> list[float]:
    """Megabytes more than after the first size, at each mark."""
    import torch

    net, sizes = net_from(way, torch), []
    for count in range(max(MARKS) + 1):
        net(torch.ones(1, CHANNELS, 1, 2 + count))
        if count in (0, *MARKS):
            sizes.append(resident_megabytes())
    return [size - sizes[0] for size in sizes[1:]]


def main() -> None:
    print(f"MB more after {', '.join(map(str, MARKS))} new sizes")
    for way in WAYS:
        with Worker() as worker:
            print(*(f"{size:6.0f}" for size in worker.call(3600, growth, way)), f" {way}", flush=True)


if __name__ == "__main__":
    from benchmarks import growth as by_name  # so that the worker can find its functions

    by_name.main()
