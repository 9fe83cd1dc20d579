import pickle
from unittest.mock import patch

import numpy as np
import pytest

import convgen
from convgen.errors import SpecError
from tests.standin.harness import net_of, values
from tests.support import conv, spec_of

LAYERS = [conv(4, 3, stride=2, algorithm="direct", name="first"), conv(2, 1, algorithm="direct")]
SIZES = {"height": {"typical": 12, "max": 40}, "width": 10}
SPEC = spec_of((2, 3, "height", "width"), *LAYERS, sizes=SIZES, dtype="float32")
no_compiling = patch("convgen.api.lower_model", side_effect=AssertionError("it compiles"))


def picture(*shape):
    return values(0, shape, np.float32)


def assert_agrees(net, x, y):
    np.testing.assert_allclose(y, net.reference(x), atol=1e-5)


@pytest.fixture(scope="module")
def net():
    return net_of(SPEC, device="emulator")


def test_a_net_its_copy_and_its_folder_take_any_size_without_compiling(net, tmp_path):
    copies = [net, pickle.loads(pickle.dumps(net)), convgen.load(net.build(tmp_path), device="emulator")]
    with no_compiling:
        for each, shape in zip(copies, [(1, 3, 3, 3), (3, 3, 7, 12), (2, 3, 9, 5)], strict=True):
            x = picture(*shape)
            out = np.empty(net.reference(x).shape, np.float32)
            assert each(x, out=out) is out
            assert_agrees(net, x, out)
        assert net(picture(0, 3, 5, 7)).shape == (0, 2, 2, 3)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 3, 41, 5), "height is 41, but it may be at most 40"),
        ((1, 3, 5, 0), "width is 0, but it must be at least 1"),
        ((1, 3, 5, 2), "width is 2, but layer 'first' needs a result that is not empty"),
        ((1, 4, 5, 5), r"takes \(batch, 3, height, width\)"),
        ((1, 3, 5), r"takes \(batch, 3, height, width\)"),
    ],
)
def test_a_size_that_is_not_allowed_is_named(net, shape, message):
    for way in (net, net.reference, net.check):
        with no_compiling, pytest.raises(SpecError, match=message):
            way(picture(*shape))


def test_the_workspace_and_the_kernels_follow_the_sizes(net):
    fixed = net_of({**SPEC, "input": [2, 3, 12, 10], "sizes": {}}, device="emulator")
    assert [kernel.grid for kernel in net.kernels] == [kernel.grid for kernel in fixed.kernels]
    assert net.workspace_bytes() == net.workspace_bytes(2, height=12) >= fixed.workspace_bytes()
    assert net.workspace_bytes(4, height=33, width=129) == 4 * 4 * 16 * 64 * 4
    for sizes, message in [
        ({"depth": 1}, "no size 'depth'"),
        ({"width": 1.5}, "whole"),
        ({"height": 41}, "40"),
    ]:
        with pytest.raises(SpecError, match=message):
            net.workspace_bytes(1, **sizes)


def test_a_twin_for_another_fixed_size_keeps_the_named_ones():
    net = net_of(
        {**SPEC, "input": [2, 3, "height", 6], "sizes": {"height": SIZES["height"]}}, device="emulator"
    )
    assert_agrees(net, x := picture(1, 3, 4, 9), net(x))
    with no_compiling:
        assert_agrees(net, x := picture(2, 3, 7, 9), net(x))
        with pytest.raises(SpecError, match="height is 41"):
            net(picture(1, 3, 41, 9))


def test_check_says_which_sizes_it_tried(net):
    report = net.check()
    assert report.ok and [tuple(each.values()) for each in report.sizes] == [(3, 3), (12, 10), (9, 11)]
    assert report.verdict.endswith("at height 3, width 3; height 12, width 10; height 9, width 11")
    assert net.check(picture(1, 3, 4, 5)).sizes == ({"height": 4, "width": 5},)
