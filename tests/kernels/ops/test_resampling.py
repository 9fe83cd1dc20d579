import numpy as np

from tests.kernels.ops.support import every_format, run, side_by_side
from tests.support import layer, verify


@every_format
def test_upsampling_and_padding(dtype, layout, arch):
    spec = side_by_side(
        ((2, 8, 3, 4), layer("upsample", scale_factor=2, activation="relu")),
        ((2, 8, 5, 6), layer("upsample", mode="bilinear", size=[3, 16], align_corners=True)),
        ((2, 3, 2, 3, 4), layer("upsample", mode="trilinear", scale_factor=[2, 1.4, 0.6])),
        ((2, 8, 3, 4), layer("pad", padding=[[1, -1], 2], value=-np.inf)),
        ((2, 5), layer("pad", pad=[4, 3], mode="reflect")),
        ((2, 8, 3, 4), layer("pad", padding=[[5, 3], 1], axis=[1, 2], mode="replicate")),
        ((2, 2, 3, 2, 2, 3, 4), layer("pad", pad=[4, 0, 0, 0, 1, 2], mode="circular")),
        dtype=dtype,
        layout=layout,
    )
    verify(spec, arch, batch=3)


def test_linear_upsampling_blends_neither_along_a_kept_axis_nor_past_the_last_cell():
    spec = side_by_side(((1, 1, 3, 2), layer("upsample", mode="bilinear", size=[3, 4])), dtype="float32")
    x = np.array([[[[0, 4], [np.nan, 0], [0, np.inf]]]])
    (y,) = run(spec, in0=x)
    np.testing.assert_equal(y[0, 0], [[0, 1, 3, 4], [np.nan] * 3 + [0], [np.nan] + [np.inf] * 3])
    verify(spec, inputs={"in0": x})


def test_positions_that_pass_32_bits():
    spec = side_by_side(((1, 1, 50_021), layer("upsample", mode="linear", size=70_001)), dtype="float32")
    assert "long long position" in verify(spec).lowered.device_code


def test_conventions_for_coordinates_and_rounding():
    """The input is a ramp, so each result shows where its cell lies."""
    conventions = [
        ({"scale_factor": 2, "rounding": "ceil"}, [0, 1, 1, 2, 2, 3, 3, 3]),
        ({"scale_factor": 2, "rounding": "round_prefer_floor"}, [0, 0, 1, 1, 2, 2, 3, 3]),
        ({"scale_factor": 2, "rounding": "round_prefer_ceil"}, [0, 1, 1, 2, 2, 3, 3, 3]),
        ({"size": 3, "coordinates": "align_corners"}, [0, 1, 3]),
        ({"size": 2, "mode": "nearest-exact"}, [1, 3]),
        ({"size": 1, "mode": "linear"}, [1.5]),
        ({"size": 1, "mode": "linear", "coordinates": "pytorch_half_pixel"}, [0]),
        ({"size": 5, "mode": "linear", "coordinates": "asymmetric"}, [0, 0.8, 1.6, 2.4, 3]),
        ({"scale_factor": 0.6, "mode": "linear"}, [1 / 3, 2]),
        ({"scale_factor": 0.6, "mode": "linear", "coordinates": "half_pixel_symmetric"}, [2 / 3, 7 / 3]),
    ]
    spec = side_by_side(*(((1, 1, 4), layer("upsample", **keys)) for keys, _ in conventions), dtype="float32")
    results = run(spec, **dict.fromkeys(spec["inputs"], np.arange(4.0).reshape(1, 1, 4)))
    for result, (keys, positions) in zip(results, conventions, strict=True):
        np.testing.assert_allclose(result.ravel(), positions, rtol=1e-6, err_msg=str(keys))
