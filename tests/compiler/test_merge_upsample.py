import pytest

from tests.support import conv, layer, lowered, spec_of, verify


def nearest(factor, **keys):
    return layer("upsample", **{"mode": "nearest", "scale_factor": factor, **keys})


@pytest.mark.parametrize(
    ("sizes", "upsample", "tested", "dtype"),
    [
        ([5, 6], nearest(2), conv(16, 3, padding=1, activation="relu"), "float16"),
        ([4, 7], nearest([3, 1]), conv(16, [2, 3], dilation=2, padding=[[3, 0], [1, 2]]), "float32"),
        ([9], nearest(4, mode="nearest-exact"), conv(24, 5, padding="causal"), "bfloat16"),
        ([2, 3, 3], nearest([1, 2, 2]), conv(8, 3, padding=1), "tfloat32"),
    ],
)
def test_the_enlarged_tensor_is_never_written(sizes, upsample, tested, dtype):
    program = verify(spec_of([2, 16, *sizes], upsample, tested, dtype=dtype)).lowered.program
    (group,) = program.groups
    assert group.layers == ("0", "1")
    assert group.rewrites_weights


@pytest.mark.parametrize(
    ("upsample", "tested", "outputs"),
    [
        (nearest(2, mode="bilinear"), conv(16, 3), ["1"]),
        (nearest(1.5), conv(16, 3), ["1"]),
        (nearest(2, rounding="ceil"), conv(16, 3), ["1"]),
        (nearest(2, activation="relu"), conv(16, 3), ["1"]),
        (nearest(2), conv(16, 3, stride=2), ["1"]),
        (nearest(2), conv(16, 3, padding=1, padding_mode="reflect"), ["1"]),
        (nearest(2), conv(16, 3), ["0", "1"]),
    ],
)
def test_what_is_left_alone(upsample, tested, outputs):
    program = lowered(spec_of([2, 16, 6, 6], upsample, tested, outputs=outputs)).program
    assert [group.layers for group in program.groups] == [("0",), ("1",)]


def test_a_cast_between_the_two_keeps_them_apart():
    layers = [layer("upsample", scale_factor=2, dtype="float32"), conv(8, 3, padding=1)]
    assert not any(group.rewrites_weights for group in lowered(spec_of([1, 8, 3, 3], *layers)).program.groups)
