"""The checks on asynchronous work, and cuda.h's rules for tensor maps."""

import re
from pathlib import Path

import numpy as np
import pytest

from convgen.emulator import Machine, launch
from convgen.errors import KernelFault
from convgen.nvrtc import compile_cuda
from tests.emulator.support import ptx, upload

SOURCE = Path(__file__).with_name("pipeline.cu").read_text()
MISTAKES = re.findall(r"\w+", re.search(r"enum Mistake \{(.*?)\}", SOURCE, re.DOTALL)[1])
FLOAT16, FLOAT32, TFLOAT32 = 6, 7, 11
MESSAGES = {
    "NO_START_BARRIER": "no barrier follows the mbarrier's initialisation",
    "NO_EMPTY_WAIT": "this write meets the (write|read)",
    "NO_FULL_WAIT": "race in shared memory|deadlock",
    "TOO_FEW_BYTES": "race in shared memory",
    "TOO_MANY_BYTES": "deadlock.*mbarrier.try_wait",
    "NO_SLAB_WAIT": "this write meets the read by `cp.async.bulk",
    "NO_SLAB_BARRIER": "this write meets the read by `cp.async.bulk",
    "NO_PROXY_FENCE": "missing fence.proxy.async",
    "NO_STORE_BARRIER": "this read meets the write by `st.shared",
    "NO_LAST_STORE_WAIT": "bulk store pending",
    "SPARE_LOAD": "exits with this load pending",
    "OVERWRITTEN_BARRIER": "written over the mbarrier",
    "UNALIGNED_COORDINATE": "innermost coordinate is not a multiple of 16 bytes",
}


def pipeline(mistake="NONE", deleted=""):
    """Five tiles on two blocks, so that the blocks part ways, with a ragged edge on each side."""
    rng, machine = np.random.default_rng(0), Machine()
    a, b = (rng.integers(-3, 4, (rows, 40)).astype(np.float16) for rows in (300, 16))
    c = machine.allocate(300 * 16 * 4)
    maps = [
        machine.encode_tiled(FLOAT16, upload(machine, a), (40, 300), [80], (16, 64), (1, 1), 0, 1, 0, 0),
        machine.encode_tiled(FLOAT16, upload(machine, b), (40, 16), [80], (16, 16), (1, 1), 0, 1, 0, 0),
        machine.encode_tiled(FLOAT32, c, (16, 300), [64], (16, 64), (1, 1), 0, 0, 0, 0),
    ]
    params = [*maps, *(np.int32(value).tobytes() for value in (5, 3, MISTAKES.index(mistake)))]
    code = compile_cuda(SOURCE, "sm_90").ptx.replace(deleted, "")
    counters = machine.launch(code, "pipeline", 2, 256, params, traffic=True)
    return machine.read(c, 300 * 16 * 4).view(np.float32).reshape(300, 16), a @ b.T, counters


def test_a_warp_specialised_pipeline():
    result, expected, counters = pipeline()
    assert np.array_equal(result, expected)
    assert counters.count("wgmma.mma_async") == 5 * 3 * 4
    assert [(block.bytes_read, block.bytes_written) for block in counters.traffic] == [
        ((172 + 16) * 80, 172 * 64),
        ((128 + 16) * 80, 128 * 64),
    ]


@pytest.mark.parametrize("mistake", MISTAKES[1:])
def test_each_mistake_in_the_protocol_is_caught(mistake):
    with pytest.raises(KernelFault, match=MESSAGES[mistake]):
        pipeline(mistake)


@pytest.mark.parametrize(
    ("deleted", "message"),
    [
        ("wgmma.fence.sync.aligned;", "missing wgmma.fence"),
        ("wgmma.wait_group.sync.aligned 1;", "this write meets the read by `wgmma"),
        ("wgmma.wait_group.sync.aligned 0;", "accumulator is used before the wgmma.wait_group"),
    ],
)
def test_each_step_around_a_wgmma_is_needed(deleted, message):
    """These go from the PTX, because ptxas serialises a wgmma whose fence or wait is conditional."""
    with pytest.raises(KernelFault, match=message):
        pipeline(deleted=deleted)


def through_shared(copy, size):
    """One thread copies into `tile` and waits, and then a plain bulk copy writes it out."""
    body = f""".shared .align 128 .b8 tile[{size}]; .shared .b64 landed;
    ld.param.u64 %d0, [out]; mov.u64 %d1, map; cvta.param.u64 %d1, %d1; mbarrier.init.shared.b64 [landed], 1;
    mbarrier.arrive.expect_tx.shared.b64 %d2, [landed], {size};
    {copy};
    again: mbarrier.test_wait.shared.b64 %p0, [landed], %d2; @!%p0 bra again;
    cp.async.bulk.global.shared::cta.bulk_group [%d0], [tile], {size};
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    return ptx(body, ".param .u64 out, .param .align 64 .b8 map[128]")


def load_tile(machine, encoded, mode, coordinates, count, offsets=""):
    opcode = f"cp.async.bulk.tensor.{mode}.shared::cluster.global.mbarrier::complete_tx::bytes"
    code = through_shared(f"{opcode} [tile], [%d1, {{{coordinates}}}], [landed]{offsets}", 4 * count)
    out = machine.allocate(4 * count)
    machine.launch(code, "k", 1, 1, [np.uint64(out).tobytes(), encoded])
    return machine.read(out, 4 * count).view(np.float32).tolist()


def test_a_tile_steps_by_its_element_strides_and_is_zero_outside():
    machine, rows = Machine(), np.arange(1, 33, dtype=np.float32).reshape(4, 8)
    encoded = machine.encode_tiled(FLOAT32, upload(machine, rows), (7, 4), [32], (4, 5), (1, 2), 0, 0, 0, 0)
    assert load_tile(machine, encoded, "2d", "4, -1", 12) == [0, 0, 0, 0, 13, 14, 15, 0, 29, 30, 31, 0]


def test_a_tf32_map_rounds():
    machine, row = Machine(), np.array([1, 1 + 2**-12, 1 + 3 * 2**-12, -3], np.float32)
    encoded = machine.encode_tiled(TFLOAT32, upload(machine, row), [4], [], [4], [1], 0, 0, 0, 0)
    assert load_tile(machine, encoded, "1d", "0", 4) == [1, 1, 1 + 2**-10, -3]


def test_an_im2col_copy_must_start_inside_its_box():
    machine, signal = Machine(), np.arange(1, 7, dtype=np.float32).repeat(4)
    tensor = FLOAT32, upload(machine, signal), (4, 3, 2), (16, 48)
    encoded = machine.encode_im2col(*tensor, [-1], [-1], 4, 5, (1, 1, 1), 0, 0, 0, 0)
    assert load_tile(machine, encoded, "3d.im2col", "0, 1, 0", 20, ", {2}")[::4] == [0, 5, 6, 0, 0]
    for start in ("0, 2, 0", "0, -2, 0", "0, 0, 2"):
        with pytest.raises(KernelFault, match="outside its box"):
            load_tile(machine, encoded, "3d.im2col", start, 20, ", {0}")
    with pytest.raises(KernelFault, match="another rank or mode"):
        load_tile(machine, encoded, "3d", "0, 0, 0", 20)
    with pytest.raises(KernelFault, match="does not hold a tensor map"):
        load_tile(machine, bytes(128), "3d", "0, 0, 0", 20)


def test_cp_async_can_report_to_an_mbarrier():
    body = """.shared .align 16 .b8 tile[16]; .shared .b64 landed; ld.param.u64 %d0, [data];
    mbarrier.init.shared.b64 [landed], 1; cp.async.ca.shared.global [tile], [%d0], 4;
    cp.async.mbarrier.arrive.noinc.shared.b64 [landed]; mbarrier.try_wait.parity.shared.b64 %p0, [landed], 0;
    ld.shared.u32 %r0, [tile]; st.global.u32 [%d0+4], %r0;"""
    data = np.array([7, 0], np.int32)
    launch(ptx(body), "k", 1, 1, [data])
    assert data.tolist() == [7, 7]


COMMON = {"data_type": FLOAT16, "address": 256, "sizes": (64, 9, 9, 2), "strides": (128, 1152, 10368)}
COMMON |= {"element_strides": (1, 1, 1, 1), "interleave": 0, "swizzle": 3, "l2_promotion": 0, "oob_fill": 0}
TILED = COMMON | {"box": (64, 8, 1, 1)}
IM2COL = COMMON | {"lower": (-1, -1), "upper": (-1, -1), "channels_per_pixel": 64, "pixels_per_column": 128}


@pytest.mark.parametrize(
    ("good", "change", "message"),
    [
        (TILED, {"address": 264}, "address must be a multiple of 16"),
        (TILED, {"sizes": (64, 0, 9, 2)}, "sizes"),
        (TILED, {"sizes": (1,) * 6}, "rank 6"),
        (TILED, {"strides": (120, 1152, 10368)}, "multiples of 16"),
        (TILED, {"strides": (128, 1152, 2**40)}, "below 2"),
        (TILED, {"strides": (2, 128, 1152, 10368)}, "match the rank"),
        (TILED, {"box": (64, 257, 1, 1)}, "1 to 256"),
        (TILED, {"box": (4, 8, 1, 1), "swizzle": 0}, "multiple of 16"),
        (TILED, {"swizzle": 2}, "exceed the swizzle's 64"),
        (TILED, {"element_strides": (1, 9, 1, 1)}, "1 to 8"),
        (TILED, {"data_type": 1, "oob_fill": 1}, "does not suit"),
        (TILED, {"interleave": 1}, "not supported"),
        (IM2COL, {"lower": (-129, 0)}, "-128 to 127"),
        (IM2COL, {"upper": (0, -10)}, "box is empty"),
        (IM2COL, {"pixels_per_column": 1025}, "1 to 1024"),
        (IM2COL, {"channels_per_pixel": 264, "swizzle": 0}, "1 to 256"),
        (IM2COL, {"sizes": (64, 9), "strides": [128], "element_strides": (1, 1)}, "3, 4 or 5"),
    ],
)
def test_the_rules_for_tensor_maps(good, change, message):
    encode = Machine().encode_tiled if good is TILED else Machine().encode_im2col
    assert len(encode(**good)) == 128
    with pytest.raises(KernelFault, match=message):
        encode(**good | change)
