import pytest

from convgen.errors import SpecError
from convgen.frontends.spec.build import build_spec
from tests.support import layer, spec_of, verify

PICTURE = [2, 8, "height", "width"]
TYPICAL = {"height": 12, "width": 10}


def at(*pairs):
    return [{"height": height, "width": width} for height, width in pairs]


def picture(*layers, **header):
    return spec_of(PICTURE, *layers, **{"sizes": TYPICAL} | header)


def test_a_u_net_that_pads_up_and_crops_back_takes_every_size():
    spec = picture(
        layer("pad", pad=[0, "-width % 4", 0, "-height % 4"], mode="replicate", name="padded"),
        layer("max_pool", kernel_size=4),
        layer("upsample", scale_factor=4, mode="bilinear", name="up"),
        layer("concat", "padded", "up"),
        layer("group_norm", num_groups=4),
        layer("slice", axis=2, stop="height"),
        layer("slice", axis=3, stop="width"),
    )
    graph = build_spec(spec).graph
    assert graph["6"].shape[2:] == graph["input"].shape[2:]
    assert all(rule.relation == "<=" for rule in graph.sizes.rules)
    verify(spec, sizes=at((1, 1), (5, 18)))


def test_a_skip_connection_is_a_rule():
    spec = picture(
        layer("avg_pool", kernel_size=2),
        layer("upsample", scale_factor=2, name="up"),
        layer("add", "up", "input", name="skip"),
    )
    executor = verify(spec, sizes=at((2, 6)))
    with pytest.raises(SpecError, match=r"width is 7, but layer 'skip' combines .*; 6 or 8 would do"):
        executor.lowered.program.at({"height": 2, "width": 7})


@pytest.mark.parametrize("positions", ["exact", "pytorch", "onnxruntime"])
def test_resizing_to_a_size_that_the_call_gives(positions):
    spec = picture(
        layer("max_pool", kernel_size=3, stride=2, padding=1, ceil_mode=True),
        layer("upsample", size=["height", "width + 3"], positions=positions),
        layer("upsample", size=["height", "width"], mode="linear", align_corners=positions == "exact"),
        layout="channels_first",
    )
    verify(spec, sizes=at((1, 1), (26, 11)))


def test_tokens_and_a_sum_far_longer_than_the_typical_one():
    spec = picture(
        layer("flatten", axis=2),
        layer("softmax", axis=2),
        layer("reshape", shape=[-1, "height", "width"]),
        layer("mean", axis=[2, 3]),
        sizes={"height": 2, "width": 2},
    )
    verify(spec, sizes=at((1, 1), (17, 31)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (picture(layer("slice", axis=2, stop="depth")), "short arithmetic on height, width"),
        (
            picture(layer("slice", axis=2, stop="height" + " * (height - width - 1)" * 99)),
            "will",
        ),
        (picture(layer("split", axis=2, split_size_or_sections=2)), "take each part with a slice"),
        (picture(layer("relu"), require=["height < 3"]), "compare two sizes"),
        (picture(layer("relu"), require=["height % 5 == 0"]), "does not hold at the typical sizes"),
        (picture(layer("relu"), sizes={"height": 4}), "'sizes.width': missing"),
        (picture(layer("relu"), sizes=TYPICAL | {"hight": 4}), "did you mean 'height'"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(SpecError, match=message):
        build_spec(spec)
