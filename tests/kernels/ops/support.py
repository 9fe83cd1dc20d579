"""Many layers in one spec, so that they share one run of NVRTC."""

import numpy as np
import pytest

import convgen
from tests.support import spec_of

# Each dtype and each layout twice, on architectures whose device code differs.
every_format = pytest.mark.parametrize(
    ("dtype", "layout", "arch"),
    [
        ("float16", "channels_last", "sm_90"),
        ("float32", "channels_first", "sm_80"),
        ("bfloat16", "channels_first", "sm_75"),
        ("tfloat32", "channels_last", "sm_80"),
    ],
)


def side_by_side(*branches, **header):
    """Each branch is an input's shape and a chain of layers.

    In branch 3 the input is "in3" and the output "out3". A `#` in a name stands for the branch's number.
    """
    inputs, layers = {}, []
    for number, (shape, *chain) in enumerate(branches):
        inputs[f"in{number}"] = list(shape)
        chain = [{"from": "in#", **chain[0]}, *chain[1:]] if chain[0]["op"] != "constant" else chain
        chain[-1] = {**chain[-1], "name": "out#"}
        layers += [_numbered(table, str(number)) for table in chain]
    outputs = [f"out{number}" for number in range(len(branches))]
    spec = spec_of((), *layers, inputs=inputs, outputs=outputs, **header)
    del spec["input"]
    return spec


def run(spec, weights=None, **inputs):
    """What the kernels give, as float64, for a test that knows the answer without the oracle."""
    result = convgen.compile(spec, weights or {}, device="emulator")(**inputs)
    if isinstance(result, dict):
        return [array.astype(np.float64) for array in result.values()]
    return result.astype(np.float64)


def _numbered(value, number):
    if isinstance(value, dict):
        return {key: _numbered(item, number) for key, item in value.items()}
    if isinstance(value, list):
        return [_numbered(item, number) for item in value]
    return value.replace("#", number) if isinstance(value, str) else value
