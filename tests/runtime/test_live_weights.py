"""Weights that come with each call, and the kernel that packs them."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

import convgen
from benchmarks import first_contact
from benchmarks.packing import compare_packing, in_any_form
from convgen.compiler.lowering import packing
from convgen.ir.dtypes import DType
from convgen.ir.size import Size
from convgen.ir.weight import Weight
from convgen.program.records import Buffer, Packed, Role, Strided
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.host_arrays import cells_of
from tests.standin.harness import CHANNELS_LAST, ONE, SHAPE, THREE, library, values, weights_of
from tests.standin.libraries import Stream
from tests.standin.system import system
from tests.support import conv, lowered, spec_of

A, B = Weight.stored("a", (6, 1, 4, 5), 0, 1), Weight.stored("b", (4, 1), 0, 1)
MOVES = [
    A.reshape(8, 15).transpose(1, 0).pad(0, 2, 3).reshape(4, 5, 1, 8).take([3, -1, 0, 0], 1),
    A.take([4, 2, 0], 0).take([2, 2], 3).take([1], 2).pad(1, 1, 1),
    Weight.concatenate([A.reshape(4, -1), Weight.full((4, 0), 0), B, Weight.full((4, 2), 0.5)], 1),
    A.take([], 2).pad(2, 1, 0),
    A.pad(3, 0, 400).transpose(3, 2, 1, 0),
]
SUMS = [
    (A * B / (B * B + Weight.full((), 1e-5)).sqrt() - A).sum(2),
    B.sum(0).sum(0) + Weight.full((1,), -np.inf),
]


def program_of(recipes, dtypes):
    arrays = {f"w{n}{dtype}": Packed(recipe, dtype) for n, recipe in enumerate(recipes) for dtype in dtypes}
    sizes = {name: Size.of(each.recipe.size * each.dtype.bytes) for name, each in arrays.items()}
    buffers = {name: Buffer(name, Role.WEIGHTS, size, Size.of(0), 0) for name, size in sizes.items()}
    program = lowered(spec_of(SHAPE, {"op": "relu"})).program
    return replace(program, weights=arrays, buffers=program.buffers | buffers)


def drawn(seed):
    return {weight.key: values(seed, weight.shape, np.float64) for weight in (A, B)}


@pytest.mark.parametrize("seed", range(3))
def test_every_step_gives_the_hosts_bits(seed, monkeypatch):
    monkeypatch.setattr(packing, "MOST_POINTERS", 12)  # several launches
    program = program_of(MOVES + SUMS, [DType.FLOAT16, DType.BFLOAT16, DType.TFLOAT32, DType.FLOAT32])
    compare_packing(program, in_any_form(drawn(seed), Random(seed)), EmulatedDevice())


def test_a_double_is_rounded_once_and_integers_stay_whole():
    near_ties = {"b": np.array([[1 + 2**-11 + 2**-40], [2**-25 + 2**-60], [-0.0], [np.inf]])}
    compare_packing(program_of([B], [DType.FLOAT16, DType.TFLOAT32]), near_ties, EmulatedDevice())
    wholes = {"b": np.array([[2**40 + 1], [-3], [0], [2**24 + 1]])}
    compare_packing(program_of([B], [DType.INT64, DType.BOOL]), wholes, EmulatedDevice())
    for dtype in (DType.INT16, DType.UINT32):
        small = {"b": np.array([[1], [0], [300], [2**15 - 1]], dtype.numpy)}
        compare_packing(program_of([B], [dtype, DType.FLOAT16]), small, EmulatedDevice())


def test_moves_need_one_launch_and_no_float64():
    tensors = {key: cells_of(array.astype(np.float32))[1] for key, array in drawn(0).items()}
    program, text = packing.with_packing(program_of(MOVES, [DType.FLOAT16]), tensors)
    assert len(program.groups[0].launches) == 1
    assert "f64" not in convgen.nvrtc.compile_cuda(text, "sm_80").ptx


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_call_brings_its_weights_at_any_size(arch):
    layers = [conv(64, 3, padding=1), {"op": "batch_norm"}, conv(64, 1)]
    spec = spec_of([1, 64, "height", 4], *layers, sizes={"height": 4})
    net = convgen.compile(spec, arch=arch, device="emulator")
    for batch, height in [(1, 4), (2, 3)]:
        weights = {key: array * batch for key, array in weights_of(spec).items()}
        x, kept = values(0, (batch, 64, height, 4)), convgen.Net(net.compilation, "emulator", weights)
        np.testing.assert_array_equal(net.run({"input": x}, weights=weights), kept(x))


def test_weights_that_do_not_fit_are_refused():
    net, weights = convgen.compile(ONE, device="emulator"), weights_of(ONE)
    for wrong, complaint in [
        ({"0.weight": weights["0.weight"]}, "'0.bias' is missing"),
        (weights | {"extra": np.ones(1)}, "'extra' is not one of its own"),
        (weights | {"0.bias": np.ones(5)}, "'0.bias' is 5, but its layer needs 4"),
        (weights | {"0.bias": np.ones(4, np.longdouble)}, "holds float128"),
    ]:
        with pytest.raises(convgen.SpecError, match=complaint):
            net.run({"input": values()}, weights=wrong)


def scaled(spec, factor):
    return {key: (array * factor).astype(np.float32) for key, array in weights_of(spec).items()}


def expected(net, weights):
    return convgen.Net(net.compilation, "emulator", weights)(values())


@pytest.mark.standin
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_weights_move_and_change_with_no_wait_and_no_copy(name):
    lib, net, results = library(name), convgen.compile(THREE), []

    def spaced(array):
        """Backwards, with gaps, and off any alignment."""
        return lib.array(np.repeat(array[::-1], 2, -1), skip=1).view(lambda whole: whole[::-1][..., ::2])

    def waits():
        return sum(count for call, count in system.calls.items() if "Sync" in call or "Memcpy" in call)

    for factor in (1, 0.5, -1, 2):
        weights = {key: spaced(array) for key, array in scaled(THREE, factor).items()}
        before = waits()
        results.append((factor, net.run({"input": lib.array(values(), CHANNELS_LAST)}, weights=weights)))
        assert factor == 1 or waits() == before
    for factor, y in results:
        np.testing.assert_array_equal(y.get(), expected(net, scaled(THREE, factor)))


@pytest.mark.standin(capabilities=(90, 90))
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_captured_call_follows_its_weights(name):
    spec = spec_of(SHAPE, conv(64, 1), conv(64, 1, algorithm="wgmma"))
    lib, net = library(name), convgen.Net(lowered(spec, "sm_90"), "cuda:0", None)
    x, weights = lib.array(values(), CHANNELS_LAST), {k: lib.array(w) for k, w in scaled(spec, 1).items()}
    with lib.capture() as replay:
        y = net.run({"input": x}, weights=weights)
    for factor in (0.5, -1):
        for key, array in scaled(spec, factor).items():
            weights[key].assign(array)
        replay(lib.stream(0))
        np.testing.assert_array_equal(y.get(), expected(net, scaled(spec, factor)))


@pytest.mark.standin
def test_weights_that_lie_elsewhere_are_copied_but_not_captured():
    lib, net = library("torch"), convgen.compile(ONE)
    x, side = lib.array(values(), CHANNELS_LAST), Stream()
    results = {factor: net.run({"input": x}, weights=scaled(ONE, factor), stream=side) for factor in (1, 2)}
    results[3] = net.run({"input": x}, weights=scaled(ONE, 3))
    side.synchronize()
    for factor, y in results.items():
        np.testing.assert_array_equal(y.get(), expected(net, scaled(ONE, factor)))
    with lib.capture(), pytest.raises(convgen.SpecError, match="a CUDA graph cannot follow it"):
        net.run({"input": x}, weights=scaled(ONE, 1))


@pytest.mark.standin
def test_a_net_that_follows_its_source_asks_at_each_call():
    lib, present = library("torch"), {}
    net = convgen.Net(lowered(ONE), "cuda:0", scaled(ONE, 1), follow=lambda: present)
    for factor in (2, 3):
        present.update({key: lib.array(array) for key, array in scaled(ONE, factor).items()})
        np.testing.assert_array_equal(net(lib.array(values())).get(), expected(net, scaled(ONE, factor)))


@pytest.mark.standin
def test_a_prepared_call_takes_addresses_alone():
    lib, net = library("torch"), convgen.compile(ONE)
    tensors = {
        "0.bias": Strided("float32", (4,), (1,)),
        "0.weight": Strided("float32", (4, 4, 3, 3), (36, 1, 12, 4)),
    }
    call = net.prepare({"input": SHAPE}, tensors, 0)
    for factor in (1, 2, 3):
        weights = scaled(ONE, factor)
        x, y = lib.array(values(), CHANNELS_LAST), lib.array(values(1), CHANNELS_LAST)
        arrays = [x, y, lib.array(weights["0.bias"]), lib.array(weights["0.weight"], CHANNELS_LAST)]
        call.launch(1, [array.data_ptr() for array in arrays])
        np.testing.assert_array_equal(y.get(), expected(net, weights))


@pytest.mark.standin
def test_the_gpu_scripts_check():
    first_contact.packed_by_a_kernel(first_contact.PACKED[0], "sm_80")
