"""What the input's gradient of each row compiles to: `python -m benchmarks.input_gradients [ROW ...]`.

It exits with 1 if one runs on `direct`, spills, has a main-loop bank conflict or, but for the depthwise rows,
goes without tensor cores. No GPU is used and nothing is timed.
"""

import argparse
import sys
from typing import Any

from benchmarks import layers
from benchmarks.counts import count
from convgen.frontends.spec.build import build_spec
from convgen.ir.conv import Conv, ConvTranspose
from convgen.program.target import TARGETS


def gradient_spec(row: layers.Row, dtype: str = "float16") -> dict[str, Any]:
    """From the output's gradient. It is the row's layer turned round, on the same weight."""
    spec = layers.spec_of(row, dtype)
    node = build_spec(spec).graph["layer"]
    op = node.op
    assert isinstance(op, Conv | ConvTranspose)
    window, (_, channels, *sizes) = op.window, spec["input"]
    layer = {
        key: value for key, value in spec["layers"][0].items() if key not in ("activation", "output_padding")
    }
    layer |= {"op": "conv", "out_channels": channels, "bias": False}
    if isinstance(op, Conv):
        axes = zip(sizes, window.padding, window.reach, window.stride, strict=True)
        unread = [(size + sum(padding) - reach) % stride for size, padding, reach, stride in axes]
        layer |= {
            "op": "conv_transpose",
            "padding": list(map(list, window.padding)),
            "output_padding": unread,
        }
    return spec | {"input": list(node.shape), "layers": [layer]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a name or a kind; default: all")
    parser.add_argument("--arch", action="append", choices=TARGETS, help="default: sm_80 and sm_90")
    options = parser.parse_args()
    met = True
    for row in layers.rows():
        if options.rows and not {row["name"], row["family"]} & set(options.rows):
            continue
        for arch in options.arch or ["sm_80", "sm_90"]:
            found = count(gradient_spec(row), TARGETS[arch])
            faults = {
                "direct": found.family == "direct",
                "spills": found.spill_bytes > 0,
                "bank conflicts": found.conflicts > 0,
                "no tensor cores": not found.tensor_cores and row["groups"] != row["in_channels"],
            }
            met &= not any(faults.values())
            figures = f"{found.registers} registers, {found.traffic:.2f} times the least traffic"
            failed = (f"FAILS: {fault}" for fault, is_found in faults.items() if is_found)
            print(f"{found.name} on {arch}: {found.family}, {figures}", *failed, sep="; ", flush=True)
    sys.exit(not met)


if __name__ == "__main__":
    main()
