"""Memory, launches and counters."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from convgen.emulator import BlockTraffic, Machine, launch, parameter_sizes
from convgen.errors import KernelFault
from tests.emulator.support import cuda, ptx


def doubler():
    body = "long long n = blockIdx.x * 256ll + t; y[n] = 2 * x[n];"
    return cuda("const short* x, short* y", body)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_fresh_and_poisoned_memory_is_nan(dtype):
    machine = Machine()
    address = machine.allocate(8)
    assert address % 256 == 0
    assert np.isnan(machine.read(address, 8).view(dtype)).all()
    machine.fill(address, 0, 8)
    machine.poison(address + 4, 4)
    assert not machine.read(address, 4).any()
    assert np.isnan(machine.read(address + 4, 4).view(dtype)).all()


def test_the_host_cannot_reach_outside_an_allocation():
    machine = Machine()
    address = machine.allocate(8)
    with pytest.raises(KernelFault, match="out of bounds"):
        machine.write(address + 4, bytes(5))
    with pytest.raises(KernelFault, match="not the start"):
        machine.free(address + 4)
    machine.free(address)
    with pytest.raises(KernelFault, match="no live allocation"):
        machine.read(address, 1)


def test_chosen_blocks_of_a_tensor_larger_than_the_host():
    machine, count = Machine(), 2**35
    x, y = machine.allocate(2 * count), machine.allocate(2 * count)
    machine.fill(x, 1, 2 * count)
    params = [np.uint64(address).tobytes() for address in (x, y)]
    machine.launch(doubler(), "k", count // 256, 256, params, blocks=[0, count // 256 - 1])
    assert machine.read(y + 2 * count - 514, 514).view(np.int16).tolist() == [-1, *[514] * 256]


def test_machines_run_in_threads_of_their_own():
    def double(value):
        x, y = np.full(256 * 200, value, np.int16), np.zeros(256 * 200, np.int16)
        launch(code, "k", 200, 256, [x, y])
        return set(y.tolist())

    code = doubler()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(double, range(8))) == [{2 * value} for value in range(8)]


def test_views_are_changed_in_place_and_one_array_is_one_pointer():
    values = np.ones((256, 2), np.int16)
    column = values[:, 1]
    launch(doubler(), "k", 1, 256, [column, column])
    assert values.tolist() == [[1, 2]] * 256


def test_parameter_sizes():
    code = cuda("char a, float* b, Pair c", "*b = a + c.x;", preamble="struct Pair { double x; int y; };")
    assert parameter_sizes(code, "k") == [1, 8, 16]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel_name": "other"}, "no kernel 'other'; it has k"),
        ({"args": [np.int32(0)]}, r"have \[8\] bytes, and the arguments have \[4\]"),
        ({"args": [3]}, "argument 0 is int"),
        ({"grid": (1, 65536)}, "grid"),
        ({"grid": 0}, "grid"),
        ({"block": (64, 32)}, "2048 threads"),
        ({"shared_bytes": 232_449}, "shared memory"),
        ({"blocks": [1]}, "outside the grid"),
        ({"ptx": ptx("").replace(")\n{", ") .maxntid 16, 1, 1 {")}, "allows 16"),
        ({"ptx": ptx("").replace(")\n{", ") .reqntid 64 {")}, "requires"),
    ],
)
def test_a_bad_launch_is_refused(change, message):
    good = {"ptx": ptx(""), "kernel_name": "k", "grid": 1, "block": 32, "args": [np.zeros(1)]}
    launch(**good)
    with pytest.raises(KernelFault, match=message):
        launch(**good | change)


@pytest.mark.parametrize(
    ("kind", "pitch", "extra_passes"),
    [
        ("int", 0, 0),
        ("int", 1, 0),
        ("int", 2, 1),
        ("int", 32, 31),
        ("int", 33, 0),
        ("char", 1, 0),
        ("int2", 1, 0),
        ("int2", 2, 2),
        ("int4", 1, 0),
        ("int4", 8, 28),
    ],
)
def test_bank_conflicts(kind, pitch, extra_passes):
    code = cuda(f"{kind}* y, int pitch", f"extern __shared__ {kind} s[]; y[i] = s[t * pitch];")
    counters = launch(code, "k", 3, 32, [np.zeros(96 * 16, np.uint8), np.int32(pitch)], 8192)
    assert counters.bank_conflicts == 3 * extra_passes


def test_conflicts_are_told_apart_by_line_and_loop():
    body = """__shared__ float s[256]; float sum = 0; s[2 * t] = t; __syncthreads();
    _Pragma("unroll 1") for (int n = 0; n < 5; ++n) sum = fmaf(sum, sum, s[4 * t + n]);
    y[t] = sum;"""
    counters = launch(cuda("float* y", body), "k", 1, 32, [np.zeros(32, np.float32)])
    assert {(site.source_line, site.in_main_loop): n for site, n in counters.conflicts.items()} == {
        (3, False): 1,
        (4, True): 15,
    }
    assert (counters + counters).main_loop_bank_conflicts == 30
    assert counters.count("fma") == counters.count("ld.shared") == 5


def test_sectors_and_traffic():
    body = "if (i < 100) y[i] = x[4 * i] + x[0];"
    arrays = [np.zeros(400, np.int32), np.zeros(100, np.int32)]
    counters = launch(cuda("const int* x, int* y", body), "k", 2, 64, arrays, traffic=True)
    assert (counters.sectors_read, counters.sectors_written) == (50 + 4, 13)
    assert counters.traffic == [BlockTraffic(0, 32, 256, 8, 256), BlockTraffic(1, 19, 148, 5, 144)]
