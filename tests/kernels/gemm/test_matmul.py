"""Products of two computed tensors."""

import pytest

from convgen.kernels.gemm.matmul import TILES, MatmulSchedule
from tests.support import layer, verify


def product_of(a, b, turned="", dtype="float16", layout="channels_first", **keys):
    """An operand that is `turned` lies transposed in memory."""
    inputs, layers = {"a": a, "b": b}, []
    for name in turned:
        *stack, rows, columns = inputs.pop(name)
        inputs[f"{name}_turned"] = [*stack, columns, rows]
        layers.append(layer("transpose", f"{name}_turned", dim0=-1, dim1=-2, name=name))
    layers.append(layer("matmul", "a", "b", name="product", **keys))
    return {"inputs": inputs, "dtype": dtype, "layout": layout, "layers": layers}


def conflicts(verified):
    return sum(counted.main_loop_bank_conflicts for counted in verified.counters)


@pytest.mark.parametrize(
    ("dtype", "turned", "arch"),
    [
        pytest.param("float16", "", "sm_80", marks=pytest.mark.slow),
        ("bfloat16", "ab", "sm_90"),
        pytest.param("tfloat32", "", "sm_90", marks=pytest.mark.slow),
        ("tfloat32", "ab", "sm_80"),
        pytest.param("float16", "a", "sm_75", marks=pytest.mark.slow),
    ],
)
def test_either_operand_may_lie_transposed(dtype, turned, arch):
    verified = verify(product_of([1, 2, 72, 136], [1, 2, 136, 40], turned, dtype), arch)
    assert verified.families == ["matmul"]
    assert all(counted.count("mma") for counted in verified.counters)
    assert not conflicts(verified)


@pytest.mark.parametrize(
    ("dtype", "layout", "family"),
    [("float32", "channels_first", "plain_matmul"), ("float16", "channels_last", "matmul")],
)
def test_odd_sizes_with_stacks_that_broadcast_and_an_epilogue(dtype, layout, family):
    spec = product_of([2, 2, 1, 65, 33], [2, 1, 3, 33, 70], dtype=dtype, layout=layout)
    spec["inputs"]["c"] = [2, 2, 3, 65, 1]
    spec["layers"].append(layer("add", "product", "c", activation="relu"))
    assert verify(spec, batch=3).families == [family]


def test_a_float32_product_of_16_bit_tensors_is_on_tensor_cores():
    assert verify(
        product_of([1, 5, 12], [1, 12, 6]) | {"dtype": "float32", "input_dtype": "float16"}
    ).families == ["matmul"]


@pytest.mark.slow
def test_one_kernel_takes_every_named_size():
    spec = product_of([1, "m", "k"], [1, "k", "n"]) | {
        "sizes": {"m": 40, "k": {"typical": 64, "multiple_of": 8}, "n": 40}
    }
    verify(spec, sizes=[{"m": 1, "k": 8, "n": 1}, {"m": 65, "k": 200, "n": 33}])


@pytest.mark.slow
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(("turned", "depth", "stages"), [("a", 32, 4), ("b", 64, 2)])
def test_every_tile_at_its_edges(tile, turned, depth, stages):
    spec = product_of([1, tile[0] + 8, 168], [1, 168, tile[1] + 8], turned)
    verified = verify(spec, "sm_90", schedule=MatmulSchedule(*tile, depth, stages))
    assert not conflicts(verified)
    assert not verified.binary.usage(verified.lowered.program.groups[0].launches[0].kernel).spill_bytes
