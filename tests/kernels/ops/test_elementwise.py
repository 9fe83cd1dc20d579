import numpy as np
import pytest

from convgen.frontends.spec.activations import ACTIVATIONS
from convgen.kernels.ops.transpose import TiledTranspose
from tests.kernels.ops.support import every_format, side_by_side
from tests.support import layer, spec_of, verify

IMAGE = (2, 8, 5, 6)


@every_format
def test_arithmetic(dtype, layout, arch):
    spec = side_by_side(
        (
            IMAGE,
            layer("constant", shape=[8, 1, 1], name="c"),
            layer("sub", "c", "in#"),
            layer("clip", max=0.7),
        ),
        (IMAGE, layer("constant", value=0.3, name="d"), layer("div", "in#", "d"), layer("prelu")),
        ((2, 1, 5, 1), layer("sigmoid", name="gate"), layer("div", "in0", "gate")),
        ((2, 8, 1, 6), layer("mul", "in#", "in2", "in0"), layer("prelu", num_parameters=8)),
        ((2, 3, 7, 7), layer("batch_norm", name="odd"), layer("add", "odd", "in#")),
        ((2, 5), layer("constant", shape=[5], activation="gelu")),
        dtype=dtype,
        layout=layout,
    )
    verify(spec, arch, batch=3)


@every_format
def test_rearranging(dtype, layout, arch):
    spec = side_by_side(
        (
            IMAGE,
            layer("split", split_size_or_sections=[3, 5], name="s"),
            layer("concat", "s.1", "s.0", "s.1"),
        ),
        (IMAGE, layer("slice", axis=3, start=4, step=-2), layer("tanh")),
        (IMAGE, layer("transpose", dim0=1, dim1=2), layer("reshape", shape=[-1, 3])),
        (IMAGE, layer("constant", shape=[8, 2, 6], name="k"), layer("concat", "k", "in#", axis=2)),
        (IMAGE, layer("argmax", axis=3, name="labels"), layer("concat", "labels", "labels", axis=2)),
        dtype=dtype,
        layout=layout,
    )
    verify(spec, arch, batch=3)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(("channels", "factor"), [(32, 2), (27, 3)])
def test_pixel_shuffle_is_one_kernel_with_its_epilogue(layout, channels, factor):
    shuffle = layer("pixel_shuffle", upscale_factor=factor)
    spec = spec_of((2, channels, 3, 5), shuffle, layer("batch_norm", activation="relu"), layout=layout)
    assert verify(spec).families == ["elementwise"]


@pytest.mark.parametrize(
    ("dtype", "arch"), [("float32", "sm_80"), ("float16", "sm_75"), ("bfloat16", "sm_80")]
)
def test_every_activation_on_nan_infinities_and_extremes(dtype, arch):
    sizes = np.concatenate([[0, np.inf, 6e4, 1e-7], np.geomspace(1e-3, 200, 200)])
    x = np.concatenate([[np.nan], sizes, -sizes])[None]
    tables = [*map(layer, ACTIVATIONS), layer("gelu", approximate="tanh"), layer("prelu")]
    tables += [layer("clip", min=0.1, max=np.inf), layer("hardsigmoid", alpha=0.2, beta=0.6)]
    spec = side_by_side(*((x.shape, table) for table in tables), dtype=dtype)
    verify(spec, arch, inputs=dict.fromkeys(spec["inputs"], x))


def test_odd_shapes_move_16_bytes_at_a_time():
    (counters,) = verify(spec_of((5, 3, 7, 7), layer("relu"), layout="channels_first")).counters
    assert counters.count("st.global.v4") > 0
    assert counters.sectors_written <= 5 * 3 * 7 * 7 * 2 // 32 + 8


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [(2, 64, 16, 12), (2, 128, 64)])
def test_a_change_of_layout_touches_each_sector_once_with_no_bank_conflicts(dtype, shape):
    last = layer("transpose", dims=[0, *range(2, len(shape)), 1])
    verified = verify(spec_of(shape, last, dtype=dtype, layout="channels_first"))
    (counters,) = verified.counters
    assert verified.families == ["transpose"] and counters.bank_conflicts == 0
    size = np.prod(shape) * np.dtype(dtype).itemsize
    assert counters.sectors_read * 32 == counters.sectors_written * 32 == size


def test_tiles_of_every_proportion(monkeypatch):
    monkeypatch.setattr("convgen.compiler.lowering.choice.FAMILIES", (TiledTranspose(),))
    shapes = [(2, 5, 700), (2, 600, 8), (2, 65, 63), (2, 7, 6), (2, 16, 3, 40)]
    branches = [(shape, layer("transpose", dim0=1, dim1=-1), layer("batch_norm")) for shape in shapes]
    verified = verify(side_by_side(*branches, layout="channels_first"), "sm_90", batch=3)
    assert verified.families.count("transpose") == len(shapes)
