"""Arrays on the GPU: used in place, converted, or refused, and never misread."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import convgen
from convgen.base import limits
from tests.standin.harness import (
    CHANNELS_LAST,
    FORK,
    ONE,
    SHAPE,
    THREE,
    assert_right,
    library,
    net_of,
    values,
)
from tests.standin.libraries import Array, Library, Stream
from tests.standin.system import system

pytestmark = pytest.mark.standin
both = pytest.mark.parametrize("name", ["torch", "cupy"])


@pytest.mark.parametrize("spec", [ONE, THREE], ids=["one", "three"])
def test_numpy_goes_in_and_comes_out(spec):
    net = net_of(spec)
    assert net.device == "cuda:0"
    assert_right(net, values(), net(values()))
    assert net.check().verdict.startswith("passed on a GPU (cuda:0)")


@both
def test_an_array_in_the_layout_is_used_in_place(name):
    lib, net = library(name), net_of(THREE)
    x = lib.array(values(), CHANNELS_LAST)
    y = net(x)
    assert (type(y), y.steps, lib.copies) == (type(x), x.steps, 0)
    assert not system.ran, "a call does not wait"
    assert_right(net, values(), y.get())


@both
@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", ml_dtypes.bfloat16), ("tfloat32", np.float32)])
def test_other_types_and_channels_first(name, dtype, stored):
    lib, net = library(name), net_of({**ONE, "dtype": dtype, "layout": "channels_first"})
    x = values(dtype=stored)
    assert_right(net, x, net(lib.array(x)).get())
    assert lib.copies == 0


@both
@pytest.mark.parametrize("dtype", ["uint8", "bool", "int64"])
def test_integers_go_in_as_they_are(name, dtype):
    layers = [*ONE["layers"], {"op": "cast", "dtype": "float32"}]
    lib, net = library(name), net_of({**ONE, "input_dtype": dtype, "layers": layers})
    x = np.abs(values() * 2).astype(dtype)
    y = net(lib.array(x, CHANNELS_LAST)).get()
    assert (y.dtype, lib.copies) == (np.float32, 0)
    assert_right(net, x, y)


@both
def test_views_and_other_layouts_are_converted(name):
    lib, net = library(name), net_of(ONE)
    whole = lib.array(values(), CHANNELS_LAST)
    views = [
        lib.array(values()),
        lib.array(values(), CHANNELS_LAST, skip=1),
        lib.array(values(shape=(2, 4, 5, 3)), CHANNELS_LAST).view(lambda x: x.swapaxes(2, 3)),
        lib.array(values(shape=(2, 8, 3, 5)), CHANNELS_LAST).view(lambda x: x[:, :4]),
        lib.array(values(shape=(4, 4, 3, 5)), CHANNELS_LAST).view(lambda x: x[::2]),
        whole.view(lambda x: x[:, :, ::-1]),
        whole.view(lambda x: x[::-1]),
        whole.view(lambda x: np.broadcast_to(x[:1], SHAPE)),
        whole.view(lambda x: x[1:]),  # 120 bytes in
    ]
    for count, view in enumerate(views, 1):
        assert_right(net, view.get(), net(view).get())
        assert lib.copies == count


@both
def test_a_later_call_leaves_an_earlier_result_alone(name):
    lib, net = library(name), net_of(THREE)
    results = [net(lib.array(values(seed), CHANNELS_LAST)) for seed in range(3)]
    for seed, y in enumerate(results):
        assert_right(net, values(seed), y.get())


@both
def test_out_is_filled_whatever_its_layout(name):
    lib, net = library(name), net_of(ONE)
    x, blank = lib.array(values(), CHANNELS_LAST), np.full(SHAPE, np.nan, np.float16)
    outs = [lib.array(blank, CHANNELS_LAST), lib.array(blank), lib.array(blank, CHANNELS_LAST, skip=3)]
    for copies, out in enumerate(outs):
        assert net(x, out=out) is out
        assert lib.copies == copies
        assert_right(net, values(), out.get())


@both
def test_out_may_share_memory_with_an_input(name):
    lib, net = library(name), net_of(ONE)
    x = lib.array(values(), CHANNELS_LAST)
    assert_right(net, values(), net(x, out=x).get())
    wide = lib.array(values(shape=(5, 4, 3, 5)), CHANNELS_LAST)
    y = net(wide.view(lambda x: x[:3]), out=wide.view(lambda x: x[2:]))
    assert_right(net, values(shape=(5, 4, 3, 5))[:3], y.get())


def test_several_inputs_and_outputs_in_any_order():
    lib, net = library("torch"), net_of(FORK)
    x, y, b = (lib.array(values(seed), CHANNELS_LAST) for seed in range(3))
    results = net(y=y, x=x, out={"b": b})
    assert list(results) == ["a", "b"] and results["b"] is b
    assert_right(net, {"x": values(0), "y": values(1)}, {name: r.get() for name, r in results.items()})
    with pytest.raises(convgen.SpecError, match="share memory"):
        net(x, y, out={"a": b, "b": b})
    with pytest.raises(convgen.SpecError, match="differ in batch"):
        net(x, y.view(lambda y: y[:1]))
    with pytest.raises(convgen.SpecError, match="takes the inputs"):
        net(x)


@both
def test_wrong_arrays_are_refused_on_every_call(name):
    lib, net = library(name), net_of(ONE)
    x = lib.array(values(), CHANNELS_LAST)
    net(x).get()
    wrong = [
        ("is float32, and the net takes float16", lib.array(values(dtype=np.float32), CHANNELS_LAST), None),
        ("is bfloat16", lib.array(values(dtype=ml_dtypes.bfloat16), CHANNELS_LAST), None),
        ("has the shape", lib.array(values(shape=(2, 5, 3, 5))), None),
        ("has the shape", lib.array(values(shape=(4, 3, 5))), None),
        ("out for .* has the shape", x, lib.array(values(shape=(1, 4, 3, 5)))),
        ("out for .* is float32", x, lib.array(values(dtype=np.float32))),
        ("broadcast view", x, x.view(lambda x: np.broadcast_to(x[:1], SHAPE))),
        (r"on the GPUs \[0, 1\]", x, lib.array(values(), ordinal=1)),
        ("must be a GPU array", x, values()),
        ("must be a GPU array", x, Library(Array).array(values())),
    ]
    for complaint, array, out in wrong:
        with pytest.raises(convgen.SpecError, match=complaint):
            net(array, out=out)
    assert len(system.ran) == 1


@both
def test_a_batch_of_zero_launches_nothing(name):
    lib, net = library(name), net_of(THREE)
    empty = values(shape=(0, *SHAPE[1:]))
    assert net(lib.array(empty)).shape == net(empty).shape == empty.shape
    assert system.calls["cuGraphLaunch"] == system.calls["cuLaunchKernelEx"] == 0


def test_a_batch_past_the_plan_runs_in_chunks():
    lib = library("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "LAUNCH_ELEMENTS", 8 * 60)
        net = net_of(THREE)
    assert net.program.max_batch == 8
    for seed in range(2):
        x = values(seed, (19, *SHAPE[1:]))
        y = net(lib.array(x, CHANNELS_LAST))  # the last result is still alive, so this one lies elsewhere
        assert_right(net, x, y.get())
    assert len(system.ran) == 2 * 3 * 3


@pytest.mark.standin(memory=2**35, writes_nothing="direct")
def test_a_batch_past_two_billion_elements_gets_whole_addresses_and_a_grid_on_x():
    """The launches are looked at, not run."""
    net, batch = net_of(ONE), 2**31 // 60 + 8
    x, y = (system.allocate(0, 120 * batch, by_library=True) for _ in range(2))
    executor = net._executor(net.device)
    executor.launch(1, executor.extents.at(batch), [x, y])
    system.finish(*system.pending)
    grids, addresses = zip(*system.launched, strict=True)
    assert sum(256 * grid[0] for grid in grids) >= 60 * batch and grids[0][0] > 65_535
    assert [(a[0] - x, a[-1] - y) for a in addresses] == [
        (120 * n * net.program.max_batch,) * 2 for n in range(3)
    ]


def test_other_spatial_sizes_specialise():
    lib, net, x = library("cupy"), net_of(ONE), values(shape=(1, 4, 2, 2))
    assert np.array_equal(net.reference(lib.array(x)), net.reference(x))
    assert_right(net, x, net(lib.array(x)).get())


def test_any_dlpack_array_works_with_out_and_its_stream_is_honoured():
    lib, net = Library(Array), net_of(THREE)
    with lib.on(Stream()):
        x, out = (lib.array(values(seed), CHANNELS_LAST, skip=8) for seed in range(2))
        net(x, out=out)
    assert_right(net, values(), out.get())
    with pytest.raises(convgen.SpecError, match="pass out="):
        net(x)


def test_the_cuda_array_interface_alone_is_refused_with_a_remedy():
    with pytest.raises(convgen.SpecError, match=r"cupy\.asarray"):
        net_of(ONE)(SimpleNamespace(__cuda_array_interface__={"version": 3, "stream": 64}))
