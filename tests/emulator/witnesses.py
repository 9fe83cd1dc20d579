"""Witnesses: kernels from another compiler, each with the exact answer that it must give.

Each is a function that runs the kernel and asserts. They use small integers, so that every dtype is exact.
"""

import functools
import itertools

import ml_dtypes
import numpy as np

from convgen.emulator import Machine, launch
from tests.emulator import gluon_kernels, triton_kernels
from tests.emulator.compilers import compile_kernel, compile_llvm
from tests.emulator.support import upload

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
DTYPES |= {"i8": np.int8, "i32": np.int32, "fp8e4nv": ml_dtypes.float8_e4m3fn}
MAP_TYPES = {"fp16": 6, "fp32": 7, "bf16": 9}
SCRATCH = [np.uint64(0), np.uint64(0)]  # two pointers that Triton appends to every kernel


def integers(dtype, *shape):
    low, high = (-128, 128) if dtype == "i8" else (-2, 3)
    return np.random.default_rng(shape).integers(low, high, shape).astype(DTYPES[dtype])


def exact(array):
    return array.astype(np.float64)


def product(
    capability,
    dtype,
    tile,
    opcodes,
    by_rows=(True, False),
    result="fp32",
    precision="tf32",
    rectify=False,
    warps=4,
):
    rows, columns, step = tile
    depth = 4 * step + 16  # more laps than stages, and a ragged end
    signature = [f"*{dtype}", f"*{dtype}", f"*{result}", "u32"]
    constants = [*tile, *by_rows, precision, rectify]
    ptx, meta = compile_kernel(triton_kernels.product, signature, constants, capability, opcodes, warps)
    a, b = integers(dtype, 2 * rows, depth), integers(dtype, depth, columns)
    c = np.full((2 * rows, columns), np.nan if "f" in result else -1, DTYPES[result])
    stored = [x if plain else x.T.copy() for x, plain in zip((a, b), by_rows, strict=True)]
    launch(ptx, "product", 2, 32 * warps, [*stored, c, np.int32(depth), *SCRATCH], meta.shared)
    assert np.array_equal(exact(c), (np.maximum(exact(a), 0) if rectify else exact(a)) @ exact(b))


def descriptor(encoded, array):
    """Triton follows each map with the tensor's shape and strides, outermost first."""
    strides = [np.int64(stride // array.itemsize) for stride in array.strides]
    return [encoded, *(value.tobytes() for value in (*map(np.int32, array.shape), *strides))]


def product_by_tma(dtype, tile, opcodes, b_by_rows=False):
    rows, columns, step = tile
    boxes = [(rows, step), (step, columns) if b_by_rows else (columns, step), (rows, columns)]
    signature = [*(f"tensordesc<{dtype}[{box[0]}, {box[1]}]>" for box in boxes), "i32"]
    ptx, meta = compile_kernel(triton_kernels.product_by_tma, signature, [*tile, b_by_rows], 90, opcodes)
    height, width, depth = rows + 5, columns + 8, 4 * step + 8  # ragged on every side
    a, b = integers(dtype, height, depth), integers(dtype, depth, width)
    c = np.full((height, width), np.nan, DTYPES[dtype])
    machine, params = Machine(), []
    for array, layout in zip((a, b if b_by_rows else b.T.copy(), c), meta.tensordesc_meta, strict=True):
        address = upload(machine, array)
        shape = array.shape[::-1], array.strides[:1], layout["block_size"][::-1], (1, 1)
        params += descriptor(
            machine.encode_tiled(MAP_TYPES[dtype], address, *shape, 0, layout["swizzle"], 0, 0), array
        )
    params += [value.tobytes() for value in (np.int32(depth), *SCRATCH)]
    machine.launch(ptx, "product_by_tma", (2, 2), 128, params, meta.shared)
    result = machine.read(address, c.nbytes).view(c.dtype).reshape(c.shape)
    assert np.array_equal(exact(result), exact(a) @ exact(b))


def im2col(channels):
    """A 2x3 filter with dilation (2, 1), stride (1, 2) and padding (1, 0) and (2, 1), tap by tap."""
    pixels = 64
    layout = f"NVMMASharedLayout(swizzle_byte_width={2 * channels}, element_bitwidth=16, rank=2)"
    signature = [f"tensordesc_im2col<fp16[{pixels},{channels}],input_rank=4,{layout}>", "*fp16", *["i32"] * 5]
    ptx, meta = compile_kernel(
        gluon_kernels.gather_pixels, signature, [pixels, channels], 90, [r"tensor\.4d.*im2col"]
    )
    image = integers("fp16", 3, 6, 7, channels)
    padded = np.pad(image, ((0, 3), (1, 0), (2, 1), (0, 0)))  # and blank images for the copy to run into
    machine = Machine()
    shape = image.shape[::-1], image.strides[2::-1], (-2, -1), (1 - 2, 0 - 2), channels, pixels, (1, 2, 1, 1)
    encoded = machine.encode_im2col(
        6, upload(machine, image), *shape, 0, meta.tensordesc_meta[0]["swizzle"], 0, 0
    )
    out = machine.allocate(2 * pixels * channels)
    for tap_h, tap_w in itertools.product((0, 2), (0, 1, 2)):
        start = [np.int32(value) for value in (0, 2 - 1, 1 * 2 - 2, tap_h, tap_w)]  # output pixel (0, 2, 1)
        params = [
            *descriptor(encoded, image),
            *(value.tobytes() for value in (np.uint64(out), *start, *SCRATCH)),
        ]
        machine.launch(ptx, "gather_pixels", 1, 128, params, meta.shared)
        windows = padded[:, tap_h : tap_h + 5, tap_w : tap_w + 7 : 2].reshape(-1, channels)
        assert np.array_equal(
            machine.read(out, 2 * pixels * channels).view(np.float16), windows[9:][:pixels].ravel()
        )


def specialised_warps():
    """Its tiles have no swizzle."""
    layout = "NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2)"
    signature = [f"tensordesc<fp32[64,8],{layout}>", "*fp32", "i32"]
    opcodes = [
        r"setmaxnreg\.dec",
        r"setmaxnreg\.inc",
        r"bar\S*\.sync\s+\d+, \d+",
        r"mbarrier\.arrive\.shared",
    ]
    ptx, meta = compile_kernel(gluon_kernels.sum_tiles, signature, [], 90, opcodes)
    machine, x = Machine(), integers("fp32", 3 * 64, 8)
    box, out = meta.tensordesc_meta[0]["block_size"][::-1], machine.allocate(64 * 8 * 4)
    encoded = machine.encode_tiled(7, upload(machine, x), x.shape[::-1], [32], box, (1, 1), 0, 0, 0, 0)
    params = [
        *descriptor(encoded, x),
        *(value.tobytes() for value in (np.uint64(out), np.int32(3), *SCRATCH)),
    ]
    machine.launch(ptx, "sum_tiles", 1, 32 * meta.num_warps, params, meta.shared)
    assert np.array_equal(machine.read(out, 64 * 8 * 4).view(np.float32), x.reshape(3, -1).sum(axis=0))


def float8_conversion(source, result, opcode):
    """Every float8, every tie between two, what lies just beside those, and values out of range."""
    every = np.sort(exact(np.arange(256, dtype=np.uint8).view(DTYPES["fp8e4nv"])))[:-2]
    ties = (every[1:] + every[:-1]) / 2
    x = np.resize([*every, *ties, *ties * 1.001, *ties * 0.999, 465, -1e4, np.inf, np.nan], 1024)
    x, y = x.astype(DTYPES[source]), np.zeros(1024, DTYPES[result])
    ptx, meta = compile_kernel(triton_kernels.convert, [f"*{source}", f"*{result}"], [1024], 90, [opcode])
    launch(ptx, "convert", 1, 128, [x, y, *SCRATCH], meta.shared)
    assert np.array_equal(exact(y), exact(exact(x).clip(-448, 448).astype(y.dtype)), equal_nan=True)


def softmax():
    ptx, meta = compile_kernel(
        triton_kernels.softmax, ["*fp32", "*fp32", "i32"], [512], 80, [r"shfl\.sync\.bfly", "ex2"]
    )
    x, y = integers("fp32", 3, 300), np.zeros((3, 300), np.float32)
    launch(ptx, "softmax", 3, 128, [x, y, np.int32(300), *SCRATCH], meta.shared)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(exact(x)).sum(axis=1, keepdims=True), rtol=1e-6)


def sum_by_last_block():
    signature = ["*fp32", "*fp32", "*i32", "*fp32"]
    ptx, meta = compile_kernel(
        triton_kernels.sum_by_last_block, signature, [256], 80, [r"atom\.global\.gpu\.acq_rel"]
    )
    x, y = integers("fp32", 5, 256), np.zeros(256, np.float32)
    launch(
        ptx,
        "sum_by_last_block",
        5,
        128,
        [x, np.zeros_like(x), np.zeros(1, np.int32), y, *SCRATCH],
        meta.shared,
    )
    assert np.array_equal(y, x.sum(axis=0))


def arrival():
    ptx = compile_llvm("barriers.ll", [r"bar\.arrive\s+1, 96"])
    x, y = np.arange(1, 65, dtype=np.int32), np.zeros(64, np.int32)
    launch(ptx, "hand_over", 1, 128, [x, y])
    assert np.array_equal(y, x[::-1])


def counted_votes():
    ptx = compile_llvm("barriers.ll", [rf"bar\.red\.{kind}\S*\s.*, 64," for kind in ("popc", "or", "and")])
    for ayes in ((0, 1), (64, 63), (17, 64)):
        votes = (np.arange(64)[::-1] < np.array(ayes)[:, None]).astype(np.int32)
        y = np.full((2, 64, 3), -1, np.int32)
        launch(ptx, "vote_by_halves", 1, 128, [votes, y])
        assert y.tolist() == [[[count, count > 0, count == 64]] * 64 for count in ayes]


def dependent_launch():
    opcodes = [r"griddepcontrol\.wait", r"griddepcontrol\.launch_dependents"]
    ptx, meta = compile_kernel(triton_kernels.add_to_earlier_launch, ["*fp32"] * 3, [256], 90, opcodes)
    machine, weights = Machine(), integers("fp32", 512)
    constants, between, last = upload(machine, weights), machine.allocate(2048), machine.allocate(2048)
    for x, y in ((constants, between), (between, last)):
        params = [np.uint64(address).tobytes() for address in (constants, x, y, *SCRATCH)]
        machine.launch(ptx, "add_to_earlier_launch", 2, 128, params, meta.shared, overlaps=True)
    assert np.array_equal(machine.read(last, 2048).view(np.float32), 3 * weights)


COPIES = [r"cp\.async\.cg", r"cp\.async\.wait_group"]
TMA = [r"tensor\.2d\.shared", r"tensor\.2d\.global", r"mbarrier\.try_wait", r"fence\.proxy\.async"]
WITNESSES = {
    "mma-f16": functools.partial(
        product, 80, "fp16", (64, 32, 64), [*COPIES, r"ldmatrix\S*x4", r"m16n8k16\S*f16"], result="fp16"
    ),
    "mma-bf16-transposed": functools.partial(
        product, 80, "bf16", (32, 32, 32), [r"ldmatrix\S*trans", r"m16n8k16\S*bf16"], by_rows=(False, True)
    ),
    "mma-short-copies": functools.partial(product, 80, "fp16", (32, 16, 16), [r"cp\.async\.ca"]),
    "mma-tf32": functools.partial(product, 80, "fp32", (32, 32, 32), [*COPIES, r"m16n8k8\S*tf32"]),
    "mma-s8": functools.partial(product, 80, "i8", (32, 32, 64), [r"m16n8k32\S*s8"], result="i32"),
    "mma-e4m3": functools.partial(product, 89, "fp8e4nv", (32, 32, 64), [r"m16n8k32\S*e4m3"]),
    "fma-f32": functools.partial(
        product, 80, "fp32", (32, 32, 16), [*COPIES, r"fma\.rn\.f32"], precision="ieee"
    ),
    "wgmma-f16-two-warpgroups": functools.partial(
        product, 90, "fp16", (128, 64, 64), [*COPIES, r"m64n64k16\S*f16"], result="fp16", warps=8
    ),
    "wgmma-bf16-transposed": functools.partial(
        product, 90, "bf16", (64, 128, 32), [r"m64n128k16\S*bf16.*1, 1, 1, 1;"], by_rows=(False, True)
    ),
    "wgmma-f16-transposed-64-bytes": functools.partial(
        product, 90, "fp16", (64, 32, 32), [r"m64n32k16\S*f16.*1, 1, 1, 1;"], by_rows=(False, True)
    ),
    "wgmma-tf32": functools.partial(product, 90, "fp32", (64, 32, 32), [r"m64n32k8\S*tf32"]),
    "wgmma-s8": functools.partial(product, 90, "i8", (64, 32, 128), [r"m64n32k32\S*s8"], result="i32"),
    "wgmma-e4m3": functools.partial(product, 90, "fp8e4nv", (64, 32, 64), [r"m64n32k32\S*e4m3"]),
    "wgmma-a-in-registers": functools.partial(
        product, 90, "fp16", (64, 32, 32), [r"wgmma\.mma_async.*\}, \{"], rectify=True
    ),
    "wgmma-s8-in-registers": functools.partial(
        product, 90, "i8", (64, 32, 64), [r"k32\S*s8.*\}, \{"], result="i32", rectify=True
    ),
    "tma-swizzle-32": functools.partial(product_by_tma, "fp16", (64, 16, 16), [*TMA, "stmatrix"]),
    "tma-swizzle-64": functools.partial(
        product_by_tma, "bf16", (64, 32, 32), [*TMA, "stmatrix"], b_by_rows=True
    ),
    "tma-swizzle-128": functools.partial(product_by_tma, "fp16", (64, 64, 64), [*TMA, "stmatrix"]),
    "tma-tf32": functools.partial(product_by_tma, "fp32", (64, 32, 32), [*TMA, r"m64n32k8\S*tf32"]),
    "im2col-swizzle-32": functools.partial(im2col, 16),
    "im2col-swizzle-128": functools.partial(im2col, 64),
    "specialised-warps": specialised_warps,
    "e4m3-from-f32": functools.partial(float8_conversion, "fp32", "fp8e4nv", r"satfinite\.e4m3x2\.f32"),
    "e4m3-from-f16": functools.partial(float8_conversion, "fp16", "fp8e4nv", r"satfinite\.e4m3x2\.f16x2"),
    "e4m3-to-f16": functools.partial(float8_conversion, "fp8e4nv", "fp16", r"cvt\.rn\.f16x2\.e4m3x2"),
    "shuffles": softmax,
    "acquire-release": sum_by_last_block,
    "arrival": arrival,
    "counted-votes": counted_votes,
    "dependent-launch": dependent_launch,
}
