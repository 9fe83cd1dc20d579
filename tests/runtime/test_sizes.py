"""What a net keeps on a GPU as input sizes come and go."""

import gc
from unittest.mock import patch

import numpy as np
import pytest

import convgen
from convgen.net.live import LiveNet, SourceWatch
from tests.standin.driver import Module
from tests.standin.harness import CHANNELS_LAST, ONE, SHAPE, THREE, assert_right, library, net_of, values
from tests.standin.libraries import Stream, synchronize
from tests.standin.system import system

pytestmark = pytest.mark.standin
both = pytest.mark.parametrize("name", ["torch", "cupy"])
two_sizes = patch("convgen.runtime.recent.SIZES", 2)


def wide(width):
    return values(width, (*SHAPE[:3], width))


def modules():
    return sum(isinstance(thing, Module) for thing in system.objects.values())


def test_sizes_share_their_weights_and_the_last_few_are_kept():
    lib, net = library("torch"), net_of(ONE)
    weights = [block for block in system.allocations.values() if not block.by_library]
    with two_sizes:
        for width in (1, 2, 1, 3, 1, 4):
            net(lib.array(wide(width), CHANNELS_LAST))
    assert [block for block in system.allocations.values() if not block.by_library] == weights
    assert modules() == 3
    assert system.calls["cuModuleLoadData"] == 5, "the size that is in use stays"
    twins = [net._for_shapes({"input": wide(width).shape}) for width in (1, 4)]
    for kind in ("_checkpoint", "_weights"):
        assert all(array is getattr(net, kind)[key] for t in twins for key, array in getattr(t, kind).items())


@both
def test_a_size_that_is_dropped_first_ends_its_queued_work(name):
    lib, net = library(name), net_of(THREE)
    with two_sizes:
        results = {width: net(lib.array(wide(width)), stream=Stream()) for width in (1, 2, 3, 4)}
    assert modules() == 3
    synchronize()
    for width, y in results.items():
        assert_right(net, wide(width), y.get())


@both
def test_a_size_that_was_captured_outlasts_the_bound(name):
    lib, net = library(name), net_of(THREE)
    x = lib.array(np.zeros_like(wide(1)))
    synchronize()
    with lib.capture() as replay:
        y = net(x)
    with two_sizes:
        for width in (2, 3, 4):
            net(lib.array(wide(width)))
    gc.collect()
    assert modules() == 4
    x.assign(wide(1))
    replay(Stream(handle=0))
    assert_right(net, wide(1), y.get())


def test_a_capture_outlasts_the_net_that_a_live_one_leaves_behind():
    lib, looks = library("torch"), [0, 1, 2]
    net = LiveNet(net_of(THREE), SourceWatch(lambda: looks.pop(0), lambda shapes: net_of(ONE), 0))
    x = lib.array(values())
    synchronize()
    with lib.capture() as replay:
        y = net(x)
    for _ in range(2):
        assert_right(net_of(ONE), values(), net(x).get())
    replay(Stream(handle=0))
    assert_right(net_of(THREE), values(), y.get())


def test_no_launch_gets_arrays_of_another_shape_than_its_own():
    lib, net = library("torch"), net_of(ONE)
    fixed = net_of(ONE | {"fixed_batch": True}, input=wide(2).shape)
    net._twins._specialiser = lambda shapes: fixed  # whatever it is asked for
    for x in (wide(2)[:1], np.concatenate([wide(2)] * 2), wide(3)):
        for array in (x, lib.array(x)):
            with pytest.raises(convgen.SpecError, match=r"give \(2, 4, 3, 2\)"):
                net(array)
    assert not system.calls["cuLaunchKernelEx"]


def test_out_serves_a_plan_whose_last_layer_has_another_name():
    from tests.frontends.graphs import model_of

    model = model_of("(float[N, 6] x) => (float[] y)", "f = Gather(x, zero) y = Sub(x, f)", zero=[0])
    lib, net, x = library("torch"), convgen.compile(model), np.arange(18, dtype=np.float32).reshape(3, 6)
    out = lib.array(np.zeros_like(x))
    assert net(lib.array(x), out=out) is out
    synchronize()
    assert np.array_equal(out.get(), x - x[0])
