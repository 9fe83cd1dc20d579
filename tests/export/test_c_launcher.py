"""The C launcher, built by nvcc and run against a stand-in runtime, beside the Python executor."""

import re

import numpy as np
import pytest

from benchmarks.families import SAMPLES
from tests.export.exports import GAP, LARGE_TENSOR_BIT, Export, assert_same_work, build
from tests.export.standin_runtime import INVALID_VALUE, NEWER_DRIVER, link, needs_nvcc, run
from tests.quantized import quantize, quantized
from tests.support import conv, layer, spec_of

pytestmark = needs_nvcc

ODD_NAME = 'x */ "\n#error y \\'

# Two inputs and two outputs, a workspace, a concat's offsets and, from the split sum, a zeroed region.
NET = {
    "inputs": {ODD_NAME: [1, 512, 4, 4], "int": [1, 64, 4, 4]},
    "outputs": ["joined", "??/"],
    "dtype": "float16",
    "layout": "channels_last",
    "layers": [
        conv(64, 3, padding=1, name="deep\n#error", **{"from": ODD_NAME}),
        layer("add", "deep\n#error", "int", name="sum"),
        conv(64, 1, name="next"),
        layer("concat", "int", "next", name="joined"),
        layer("relu", "sum", name="??/"),
    ],
}
FIXED = spec_of([3, 5, 7], layer("relu"), fixed_batch=True, input_dtype="uint8")
BOUNDED = spec_of([5, 7], layer("relu"), sizes={"batch": {"min": 4, "max": 7}})
EXPORTS = {
    "ampere": (NET, "sm_80"),
    "hopper": (NET | {"layers": [NET["layers"][0] | {"algorithm": "wgmma"}, *NET["layers"][1:]]}, "sm_90"),
    "fixed": (FIXED, "sm_75"),
    "bounded": (BOUNDED, "sm_75"),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """All in one library, which also shows that exports link together."""
    parent = tmp_path_factory.mktemp("exports")
    built = {name: build(parent, name, *source) for name, source in EXPORTS.items()}
    library = link(parent / "nets.so", *(folder / "net.o" for _, folder in built.values()))
    return {name: Export(program, library, folder) for name, (program, folder) in built.items()}


@pytest.fixture(params=["ampere", "hopper"])
def export(request, exports):
    return exports[request.param]


def test_the_nets_reach_every_part_of_the_launcher(exports):
    for name in ("ampere", "hopper"):
        program = exports[name].program
        assert 0 < program.zeroed_bytes(1) < program.workspace_bytes(1)
    hopper = exports["hopper"].program
    assert any(launch.overlaps for launch in hopper.launches)
    assert any(launch.is_persistent for launch in hopper.launches)
    assert max(launch.shared_bytes for launch in hopper.launches) > 48 * 1024
    runtime = exports["hopper"].runtime()
    exports["hopper"].run(1)
    assert {"encode_tiled", "encode_im2col"} <= set(runtime.calls)


@pytest.mark.parametrize(("batch", "sm_count"), [(1, 132), (7, 3), (5000, 114)])
def test_launches_are_those_of_the_python_plan(export, batch, sm_count):
    assert_same_work(export, batch, sm_count)


@pytest.mark.parametrize("extra", [0, 5])
def test_a_large_batch_runs_in_the_same_chunks(export, extra):
    assert_same_work(export, 2 * export.program.max_batch + extra)


def test_sizes(export):
    program = export.program
    assert export.bytes("weights") == program.weights_bytes
    for batch in (0, 3, 2**31 - 1):
        assert export.bytes("workspace", batch) == program.workspace_bytes(batch)
        assert export.bytes("input_0", batch) == batch * 512 * 16 * 2
        assert export.bytes("output_1", batch) == batch * 64 * 16 * 2
    assert export.bytes("workspace", -1) == 0


def test_a_batch_outside_the_bounds_starts_no_work(exports):
    bounded = exports["bounded"]
    for batch in (4, 7):
        assert_same_work(bounded, batch)
    runtime = bounded.runtime()
    assert [bounded.run(batch) for batch in (3, 8, 0)] == [INVALID_VALUE, INVALID_VALUE, 0]
    assert not runtime.calls


def test_a_fixed_batch_takes_no_other_and_needs_no_weights_or_workspace(exports):
    fixed = exports["fixed"]
    assert_same_work(fixed, 1)
    assert (fixed.bytes("input", 3), fixed.bytes("output", 3)) == (3 * 5 * 7, 3 * 5 * 7 * 2)
    runtime = fixed.runtime()
    assert [fixed.run(batch) for batch in (0, 1, 6)] == [INVALID_VALUE] * 3
    assert not runtime.calls
    assert fixed.run(3, [0, GAP, 2 * GAP, 0]) == 0


def test_an_empty_batch_does_nothing(export):
    runtime = export.runtime()
    assert export.run(0, [0] * len(export.pointers)) == 0
    assert not runtime.calls


def test_bad_arguments_start_no_work(export):
    runtime, good = export.runtime(), export.pointers
    assert export.run(-1) == INVALID_VALUE
    for index, pointer in enumerate(good):
        for bad in (0, pointer + 16, good[-2] + 256 if pointer != good[-2] else good[1]):
            assert export.run(2, [*good[:index], bad, *good[index + 1 :]]) == INVALID_VALUE
    assert not runtime.calls
    assert export.run(2, [good[0], good[1], good[1], *good[3:]]) == 0, "inputs may overlap"


def test_the_first_failure_is_returned_and_ends_the_call(export):
    healthy, batch = export.runtime(), export.program.max_batch + 1
    export.run(batch)
    for position in range(len(healthy.calls)):
        runtime = export.runtime()
        runtime.failing_call = position
        assert export.run(batch) == 700 + position
        assert len(runtime.calls) == position + 1


def test_each_device_has_its_limits_raised(exports):
    runtime = exports["hopper"].runtime()
    for runtime.ordinal in (0, 1):
        assert exports["hopper"].run(1) == 0, runtime.errors


def test_a_driver_without_tensor_maps(exports):
    runtime = exports["hopper"].runtime()
    runtime.has_encoders = False
    assert exports["hopper"].run(1) == NEWER_DRIVER
    assert not runtime.device.work


@pytest.mark.parametrize(
    ("driver", "batch", "cleared"), [(13010, 7, True), (13010, 8, False), (13020, 7, False)]
)
def test_old_drivers_have_one_bit_cleared_for_a_tensor_under_128_kib(exports, driver, batch, cleared):
    runtime = exports["hopper"].runtime(driver=driver)
    exports["hopper"].run(batch)
    # The first map is of the first input, which has 16 KiB for each sample.
    (_, _, actual), (_, _, encoded) = runtime.device.work[1], exports["hopper"].python_work(batch)[1]
    difference = np.frombuffer(actual[0], np.uint64) ^ np.frombuffer(encoded[0], np.uint64)
    assert difference.tolist() == [0, LARGE_TENSOR_BIT * cleared] + [0] * 14


def test_symbols_are_prefixed_and_nothing_allocates_prints_or_exits(export):
    symbols = [line.split()[-2:] for line in run("nm", "-g", export.folder / "net.o").splitlines()]
    assert all(export.program.name in name for kind, name in symbols if kind in "TDB")
    needed = " ".join(name for kind, name in symbols if kind == "U")
    assert not re.search(
        r"alloc|_Zn[wa]|print|puts|\bexit|abort\b|Synchronize|\bcu[A-Z]", needed.replace("guard_abort", "")
    )


def test_the_headers_are_plain_c(exports, tmp_path):
    (tmp_path / "main.c").write_text(
        "".join(f'#include "{e.folder / name}.h"\n' for name, e in exports.items()) * 2
    )
    run("nvcc", "-Xcompiler=-std=c99,-Wall,-Werror", "-c", tmp_path / "main.c", "-o", tmp_path / "main.o")


def test_the_wrong_architecture_is_refused_with_the_right_options(exports, tmp_path):
    with pytest.raises(AssertionError, match=r"planned for sm_90: build it with nvcc .*compute_90a"):
        run("nvcc", "-arch=sm_90", "-E", exports["hopper"].folder / "hopper.cu", "-o", tmp_path / "text")


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_every_family_exports(sample, tmp_path):
    program, folder = build(tmp_path, sample.name, sample.spec, sample.arch or "sm_80")
    assert_same_work(Export(program, link(tmp_path / "net.so", folder / "net.o"), folder), 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_quantized_net_is_launched_as_python_launches_it(tmp_path, dtype):
    product = quantized(conv(64, 3, padding=1, algorithm="wgmma"), "x", weight_dtype=dtype, result=dtype)
    spec = spec_of((2, 64, 8, 8), quantize("x", dtype=dtype), *product)
    program, folder = build(tmp_path, "quantized", spec, "sm_90")
    assert_same_work(Export(program, link(tmp_path / "net.so", folder / "net.o"), folder), 3, 132)
