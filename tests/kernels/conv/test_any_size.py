import pytest

from tests.support import conv, layer, spec_of, verify

DEPTHWISE = {"groups": 16, "padding": "same"}
# The input's channels, and the layers.
CASES = {
    "depthwise": (16, [conv(16, 3, stride=2, algorithm="depthwise", **DEPTHWISE)]),
    "depthwise, dilated": (16, [conv(16, 5, dilation=2, algorithm="depthwise", **DEPTHWISE)]),
    "separable": (16, [conv(16, 3, activation="relu6", **DEPTHWISE), conv(8, 1)]),
    "banded": (16, [conv(16, (9, 13), algorithm="banded", **DEPTHWISE)]),
    "grouped": (16, [conv(16, 3, groups=4, stride=2, padding="same", algorithm="grouped")]),
    "stem": (3, [conv(16, 5, stride=2, padding="same", algorithm="stem")]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_family_for_pictures_takes_every_size(name):
    channels, layers = CASES[name]
    spec = spec_of([2, channels, "height", "width"], *layers, sizes={"height": 12, "width": 16})
    sizes = [{"height": 1, "width": 1}, {"height": 18, "width": 35}]
    assert verify(spec, sizes=sizes).families == [name.partition(",")[0]]


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(("stride", "multiple_of"), [(1, 8), (2, 1)])
def test_a_1d_depthwise_layer_takes_every_length(layout, stride, multiple_of):
    layers = [conv(16, 4, stride=stride, **DEPTHWISE), layer("silu")]
    sizes = {"length": {"typical": 64, "multiple_of": multiple_of}}
    spec = spec_of([2, 16, "length"], *layers, layout=layout, sizes=sizes)
    lengths = [{"length": multiple_of}, {"length": 38 * multiple_of}]
    assert verify(spec, sizes=lengths).families == ["depthwise_1d"]
