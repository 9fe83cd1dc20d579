"""NVIDIA's own library as a witness. nvcc takes minutes over it, so its output is kept in pytest's cache."""

import ctypes
import functools
import hashlib
import itertools
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest

from convgen.emulator import Machine, launch
from tests.emulator.support import upload
from tests.emulator.witnesses import DTYPES, exact, integers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]

ADDRESS, INT = ctypes.c_uint64, ctypes.c_int
INTS, LONGS = ctypes.POINTER(INT), ctypes.POINTER(ADDRESS)
ENCODER = ctypes.CFUNCTYPE(
    None, ADDRESS, INT, INT, ADDRESS, LONGS, LONGS, INTS, INTS, INTS, INT, INT, INTS, INT
)


@pytest.fixture(scope="module")
def build(pytestconfig):
    cutlass = distribution("nvidia-cutlass")
    root = cutlass.locate_file("cutlass_library/source")

    def build(name, *options):
        source = Path(__file__).with_name(f"{name}.cu")
        key = hashlib.sha256(repr((source.read_text(), options, cutlass.version)).encode()).hexdigest()[:16]
        folder = pytestconfig.cache.mkdir(f"{name}-{key}")
        if not (folder / "output").exists():
            command = ["nvcc", "-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG", "--keep", "-o", "output"]
            command += [
                f"-I{root}/include",
                f"-I{root}/tools/util/include",
                "-gencode=arch=compute_90a,code=compute_90a",
            ]
            subprocess.run([*command, *options, source], cwd=folder, check=True)
        return folder

    return build


@pytest.mark.parametrize(
    ("kernel", "dtype", "result", "opcode"),
    [
        ("turing", "fp16", "fp32", "ldmatrix.sync.aligned.x1"),
        ("turing", "fp16", "fp32", "mma.sync.aligned.m16n8k8.row.col.f32.f16"),
        ("turing_transposed", "fp16", "fp32", "ldmatrix.sync.aligned.x2.trans"),
        ("bf16_k8", "bf16", "fp32", "mma.sync.aligned.m16n8k8.row.col.f32.bf16"),
        ("tf32_k4", "fp32", "fp32", "mma.sync.aligned.m16n8k4"),
        ("f16_sums", "fp16", "fp16", "mma.sync.aligned.m16n8k16.row.col.f16"),
        ("wgmma_k_plain", "fp16", "fp32", "wgmma.mma_async"),
        ("wgmma_mn_plain", "fp16", "fp32", "wgmma.mma_async"),
        ("wgmma_mn_32", "fp16", "fp32", "wgmma.mma_async"),
    ],
)
def test_cute_atoms(build, kernel, dtype, result, opcode):
    ptx = (build("cute_atoms", "-ptx") / "output").read_text()
    rows, threads = (64, 128) if kernel.startswith("wgmma") else (32, 32)
    a, b = integers(dtype, rows, 32), integers(dtype, rows // 2, 32)
    c = np.full((rows, rows // 2), np.nan, DTYPES[result])
    assert launch(ptx, kernel, 1, threads, [a, b, c]).count(opcode)
    assert np.array_equal(c, exact(a) @ exact(b).T)


BYTES = {"u8": np.uint8, "s8": np.int8}


@pytest.mark.parametrize("kernel", ["mma_u8_s8", "mma_s8_u8", "wgmma_u8_s8", "wgmma_s8_u8"])
def test_products_of_mixed_signs(build, kernel):
    ptx, (name, left, right) = (build("cute_bytes", "-ptx") / "output").read_text(), kernel.split("_")
    a, b = integers("i8", 64, 64).view(BYTES[left]), integers("i8", 32, 64).view(BYTES[right])
    c = np.zeros((64, 32), np.int32)
    counters = launch(ptx, kernel, 1, 128 if name == "wgmma" else 32, [a, b, c])
    assert any(op.startswith(name) and f"s32.{left}.{right}" in op for op in counters.instructions)
    assert np.array_equal(c, exact(a) @ exact(b).T)


@pytest.mark.parametrize("name", BYTES)
def test_saturating_packs(build, name):
    ptx, limits = (build("cute_bytes", "-ptx") / "output").read_text(), np.iinfo(BYTES[name])
    x, y = np.arange(-512, 512, dtype=np.int32), np.zeros(1024, BYTES[name])
    assert launch(ptx, f"pack_{name}", 1, 256, [x, y]).count(f"cvt.pack.sat.{name}")
    assert np.array_equal(y, x.clip(limits.min, limits.max))


def encode(
    machine, out, kind, rank, address, sizes, strides, box, lower, upper, channels, pixels, steps, swizzle
):
    tensor = kind, address, sizes[:rank], strides[: rank - 1]
    if pixels:
        corners = lower[: rank - 2], upper[: rank - 2]
        encoded = machine.encode_im2col(*tensor, *corners, channels, pixels, steps[:rank], 0, swizzle, 0, 0)
    else:
        encoded = machine.encode_tiled(*tensor, box[:rank], steps[:rank], 0, swizzle, 0, 0)
    ctypes.memmove(out, encoded, len(encoded))


def convolve(x, w, before, after, stride, dilation):
    padded = np.pad(exact(x), [(0, 0), *zip(before, after, strict=True), (0, 0)])
    total = 0
    for tap in itertools.product(*map(range, w.shape[1:-1])):
        axes = zip(tap, w.shape[1:-1], padded.shape[1:-1], stride, dilation, strict=True)
        window = [slice(r * d, size - (k - 1 - r) * d, s) for r, k, size, s, d in axes]
        total = total + padded[:, *window] @ exact(w[:, *tap]).T
    return total


@pytest.mark.parametrize(
    ("image", "taps", "before", "after", "stride", "dilation"),
    [
        ((9, 9), (3, 3), (1, 1), (1, 1), (1, 1), (1, 1)),
        ((11, 14), (2, 3), (0, 2), (3, 1), (1, 2), (3, 1)),
        ((13, 10), (4, 1), (2, 0), (0, 1), (3, 1), (1, 2)),
        ((50,), (4,), (5,), (0,), (2,), (3,)),
        ((5, 6, 9), (1, 2, 3), (0, 2, 1), (1, 0, 3), (2, 1, 3), (1, 3, 2)),
    ],
)
def test_cutlass_convolves_through_im2col_copies(build, image, taps, before, after, stride, dilation):
    options = "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL", "-shared", "-Xcompiler=-fPIC", "-Xlinker=-Bsymbolic"
    folder = build("cutlass_fprop", f"-DAXES={len(image)}", "-DCUTLASS_ENABLE_GDC_FOR_SM90", *options)
    x, w = integers("fp16", 3, *image, 72), integers("fp16", 80, *taps, 72)
    expected = convolve(x, w, before, after, stride, dilation)
    residual = integers("fp16", *expected.shape)
    machine = Machine()
    addresses = [*(upload(machine, array) for array in (x, w, residual)), machine.allocate(residual.nbytes)]
    geometry = np.array([*x.shape, *w.shape, *before, *after, *stride, *dilation], np.int32)
    packed, figures = ctypes.create_string_buffer(4096), (INT * 6)()
    encoder = ENCODER(functools.partial(encode, machine))
    ctypes.CDLL(folder / "output").prepare(
        geometry.ctypes, *map(ADDRESS, addresses), encoder, packed, figures
    )
    *grid, threads, shared, size = figures

    ptx = (folder / "cutlass_fprop.ptx").read_text()
    counters = machine.launch(ptx, "fprop", grid, threads, [packed.raw[:size]], shared, overlaps=True)
    result = machine.read(addresses[-1], residual.nbytes).view(np.float16).reshape(expected.shape)
    assert np.array_equal(result, expected + residual)
    for opcode in (
        ".im2col.",
        ".im2col_no_offs.",
        "elect.sync",
        "wgmma.mma_async",
        "stmatrix",
        "griddepcontrol.wait",
    ):
        assert any(opcode in name for name, count in counters.instructions.items() if count), opcode
