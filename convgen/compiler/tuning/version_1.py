"""Version 1 named a task in prose. This is the grammar of that prose, frozen, and its reading as data.

conv 3x3, stride 2x2, dilation 1x2, padding 1x(0,1) (reflect), 4 groups, then bias, then mul 0.5, then relu
in:  32x12x12 float16 channels_last
out: 32x6x5 float16 with strides (1920, 1, 320, 64)

A linear layer was a `conv` with a kernel of 1.
"""

import re
from math import isfinite, prod
from typing import Any

_OP = re.compile(
    r"(?P<op>conv|conv_transpose) (?P<kernel>[\dx]+)"
    r"(?:, stride (?P<stride>[\dx]+))?"
    r"(?:, dilation (?P<dilation>[\dx]+))?"
    r"(?:, padding (?P<padding>\S*[\d)]))?"
    r"(?: \((?P<mode>\w+)\))?"
    r"(?:, (?P<groups>\d+) groups)?"
)
_TENSOR = re.compile(
    r"(?P<shape>[\dx]+) (?P<dtype>\w+) (?:channels_(?P<channels>first|last)|with strides \((?P<strides>.+)\))"
)
_OPERAND = re.compile(r"(bias|residual|term|scale|divisor|slope)\d*")


def migrated(entry: Any) -> Any:
    """An entry as version 2 has it. One that is damaged is left for the reader of that version to refuse."""
    if not isinstance(entry, dict) or not isinstance(lines := entry.get("task"), list):
        return entry
    try:
        return {**entry, "task": _task(*map(str, lines))}
    except (TypeError, ValueError):
        # `convgen tune` did not write these lines, but they are the user's.
        return {**entry, "task": None, "unread_task": lines}


def _task(what: str, input: str, output: str) -> dict[str, Any]:
    head, *steps = what.split(", then ")
    op = _parts(_OP, head)
    kernel = _sizes(op["kernel"])
    sides = [side.strip("()").split(",") for side in op["padding"].split("x")] if op["padding"] else []
    return {
        "op": op["op"],
        "kernel_size": kernel,
        "stride": _sizes(op["stride"]) if op["stride"] else [1] * len(kernel),
        "dilation": _sizes(op["dilation"]) if op["dilation"] else [1] * len(kernel),
        "padding": [[int(side[0]), int(side[-1])] for side in sides] or [[0, 0]] * len(kernel),
        "padding_mode": op["mode"] or "zeros",
        "groups": int(op["groups"] or 1),
        "input": _tensor(input.removeprefix("in:  ")),
        "output": _tensor(output.removeprefix("out: ")),
        "epilogue": [_step(step) for step in steps],
    }


def _tensor(text: str) -> dict[str, Any]:
    tensor = _parts(_TENSOR, text)
    channels, *sizes = shape = _sizes(tensor["shape"])
    pixel_strides = [prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    if tensor["channels"] == "first":
        strides = [prod(shape), prod(sizes), *pixel_strides]
    elif tensor["channels"] == "last":
        strides = [prod(shape), 1, *(stride * channels for stride in pixel_strides)]
    else:
        strides = [int(stride) for stride in tensor["strides"].split(",")]
    return {"dtype": tensor["dtype"], "shape": shape, "strides": strides}


def _step(text: str) -> dict[str, Any]:
    """An activation, `bias`, or an operator and then a number or the name of a kernel's parameter."""
    op, _, operand = text.partition(" ")
    if operand.startswith("bias"):
        return {"op": "bias"}
    if not operand or _OPERAND.fullmatch(operand):
        return {"op": op}
    return {"op": op, "number": number if isfinite(number := float(operand)) else str(number)}


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split("x")]


def _parts(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError(text)
    return match
