"""int16, uint16 and uint32, which share their sizes with floats."""

import numpy as np
import pytest

from convgen.ir.dtypes import DType
from tests.support import conv, layer, spec_of, verify


@pytest.mark.parametrize("dtype", [DType.INT16, DType.UINT16, DType.UINT32])
def test_they_are_read_written_and_ordered(dtype):
    least, most = dtype.limits
    x = np.random.default_rng(0).integers(least, most, (1, 8, 3, 8), dtype.numpy, endpoint=True)
    x.flat[:3] = least, most, most - 1
    layers = [
        layer("sort", "input", name="sorted"),
        layer("elementwise", "input", name="wrapped", expr="x * 3 + 1", dtype=dtype, wrap=True),
        layer("elementwise", "input", name="saturated", expr="x * 1.5 - 9", dtype=dtype),
        layer("elementwise", "input", expr=f"x / {most}"),
        conv(8, 3, padding=1, dtype="float32"),
        layer("elementwise", name="product", expr="x * 9999", dtype=dtype),
    ]
    outputs = ["sorted", "wrapped", "saturated", "product"]
    results = verify(
        spec_of(x.shape, *layers, input_dtype=dtype, outputs=outputs), inputs={"input": x}
    ).outputs()
    np.testing.assert_array_equal(results["sorted"], np.sort(x))
    np.testing.assert_array_equal(results["wrapped"], x * 3 + 1)
