"""A bad layer is refused with its name, its key and a remedy."""

import pytest

from convgen.errors import SpecError
from convgen.frontends.spec.build import build_spec
from tests.support import layer, spec_of

BAD_LAYERS = [
    (layer("max_pool", kernel_size=9), "lower kernel_size"),
    (layer("max_pool", kernel_size=300, padding=150), "'kernel_size'.*limit"),
    (layer("avg_pool", kernel_size=1, stride=2**30, padding=2**30), "padding.*limit"),
    (layer("avg_pool", kernel_size=[2, 2, 2]), "'kernel_size'.*one for each"),
    (layer("max_pool", kernel_size=2, stride=[]), "'stride'.*one for each"),
    (layer("max_unpool", indices="input"), "'indices'.*no max_pool"),
    (layer("max_unpool", indices="pol"), "'indices'.*did you mean 'pool'"),
    (layer("max_unpool", "input", indices="pool"), "the pool gave 1x6x4x4"),
    (layer("upsample"), "either it or size"),
    (layer("upsample", size=4, scale_factor=2), "either it or size"),
    (layer("upsample", scale_factor=0.1), "no cells"),
    (layer("upsample", scale_factor=float("nan")), "'scale_factor'"),
    (layer("upsample", scale_factor=60_000), "limits"),
    (layer("upsample", size=4, mode="trilinear"), "'mode'.*'linear' takes any"),
    (layer("upsample", size=4, align_corners=True), "'align_corners'.*linear modes"),
    (layer("upsample", size=4, mode="linear", rounding="ceil"), "'rounding'"),
    (layer("upsample", size=4, mode="linear", align_corners=True, coordinates="asymmetric"), "keep one"),
    (layer("pad"), "either pad alone, or padding"),
    (layer("pad", pad=[1, 1, 1]), "two numbers for each axis"),
    (layer("pad", pad=[0] * 8), "6 at most"),
    (layer("pad", padding=[1, 1, 1]), "'padding'.*2 axes"),
    (layer("pad", padding=4, mode="reflect"), "3 at most"),
    (layer("pad", padding=-1, mode="replicate"), "only 'constant'"),
    (layer("pad", padding=-2), "crop less"),
    (layer("pixel_shuffle", upscale_factor=2), "'upscale_factor'.*4 divides"),
    (layer("mean", axis=[2, -2]), "each only once"),
    (layer("mean", axis=[]), "at least one axis"),
    (layer("softmax", axis=0), "'axis'.*use 1 to 3"),
    (layer("argmax", activation="relu"), "gives integers"),
    (layer("layer_norm"), "'normalized_shape'.*axis = 1"),
    (layer("layer_norm", normalized_shape=6), "its last sizes"),
    (layer("layer_norm", normalized_shape=[1, 6, 4, 4]), "its last sizes"),
    (layer("group_norm", num_groups=4), "divides the input's 6"),
    (layer("instance_norm", num_features=4), "has 6 channels"),
    (layer("yolo_decode", boxes_per_cell=2, classes=20), "grid of 30 channels"),
    (layer("nms"), r"\(batch, boxes, 6\)"),
    (layer("nms", iou_threshold=50), "'iou_threshold'"),
]


@pytest.mark.parametrize(("table", "message"), BAD_LAYERS, ids=[message for _, message in BAD_LAYERS])
def test_a_bad_layer(table, message):
    pool = layer("max_pool", kernel_size=2, name="pool")
    with pytest.raises(SpecError, match=f"layer 'bad': .*{message}"):
        build_spec(spec_of((1, 6, 8, 8), pool, {**table, "name": "bad"}))


def test_too_many_boxes():
    with pytest.raises(SpecError, match="65,536 boxes at most"):
        build_spec(spec_of((1, 65_537, 6), layer("nms")))
