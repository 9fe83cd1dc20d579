import random

import pytest

from convgen.errors import SpecError
from convgen.kernels.conv.stem.family import Stem, StemSchedule
from tests.kernels.support import seeds
from tests.support import conv, layer, lowered, spec_of, verify

LAYOUTS = ["channels_last", "channels_first"]


def stem(out_channels, kernel_size, **keys):
    return conv(out_channels, kernel_size, algorithm="stem", **keys)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("out_channels", "kernel", "stride", "padding"),
    [(64, 7, 2, 3), (64, 3, 1, 1), (96, 4, 4, 0), (48, 3, 2, 1)],
)
def test_well_known_stems_read_either_layout_in_place(layout, out_channels, kernel, stride, padding):
    first = conv(out_channels, kernel, stride=stride, padding=padding, activation="relu")
    run = verify(spec_of([2, 3, 20, 40], first, layout=layout), batch=3)
    assert run.families[0] == "stem"
    assert run.counters[0].count("mma")
    assert not any(site.opcode.startswith("ld.") for site in run.counters[0].conflicts)


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("sm_75", "float16"), ("sm_86", "tfloat32"), ("sm_90", "bfloat16"), ("sm_120", "float16")],
)
def test_architectures_and_dtypes(arch, dtype):
    verify(spec_of([2, 3, 9, 24], stem(40, 3, stride=2, padding=1), dtype=dtype), arch)


@pytest.mark.parametrize(
    ("shape", "first"),
    [
        ([2, 3, 11, 35], stem(35, 5, padding=2)),
        ([2, 3, 9, 13], stem(16, 5, padding=[[4, 1], [2, 3]], padding_mode="reflect")),
        ([2, 1, 330], stem(200, 10, stride=5)),
        ([2, 2, 4, 6, 10], stem(6, 3, stride=[2, 1, 1], padding=1)),
    ],
)
def test_odd_sizes_padding_modes_and_ranks(shape, first):
    verify(spec_of(shape, first, layout="channels_first"))


@pytest.mark.parametrize(("rows", "columns"), [(1, 16), (4, 8)])
def test_tile_edges_with_a_residual_and_a_concat(rows, columns):
    net = [
        stem(24, 3, stride=2, padding=1, name="first"),
        layer("add", "first", "skip", activation="relu", name="sum"),
        layer("concat", "skip", "sum"),
    ]
    spec = spec_of([], *net, inputs={"image": [1, 4, 9, 33], "skip": [1, 24, 5, 17]})
    del spec["input"]
    spec["layers"][0]["from"] = "image"
    verify(spec, schedule=StemSchedule(rows, columns, 16, 1), batch=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "first", "dtype"),
    [
        ([2, 3, 32, 56], conv(40, 16, stride=16), "float16"),
        ([2, 3, 15, 30], conv(24, 7, stride=[3, 7], padding=[2, 0]), "float32"),
        pytest.param([2, 2, 500], conv(24, 160, stride=160), "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_a_patch_embedding_is_a_plain_product(shape, first, dtype, layout):
    run = verify(spec_of(shape, first, dtype=dtype, layout=layout), batch=3)
    assert run.families[0] == "stem"
    assert "implicit_gemm" in run.lowered.program.groups[0].launches[0].kernel


@pytest.mark.parametrize(
    ("shape", "first", "dtype", "reason"),
    [
        ([1, 5, 8, 8], stem(8, 3), "float16", "at most 4 input channels"),
        ([1, 3, 8, 8], stem(8, 3), "float32", "no tensor cores"),
        ([1, 3, 8, 8], stem(8, 3, dilation=2), "float16", "dilated"),
        ([1, 3, 40, 40], stem(8, 31), "float16", "too large"),
        ([1, 3, 90000], stem(8, 3, stride=2000), "float16", "stride is too long"),
    ],
)
def test_it_says_why_it_declines(shape, first, dtype, reason):
    with pytest.raises(SpecError, match=reason):
        lowered(spec_of(shape, first, dtype=dtype))


@seeds(4, 80)
def test_random_layers_on_random_schedules(seed):
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 2, 3])
    kernel = [draw.randint(1, (11, 6, 3)[rank - 1]) for _ in range(rank)]
    sizes = [k + draw.randint(0, 7) for k in kernel[:-1]] + [draw.choice([16, 40, draw.randint(11, 70)])]
    first = stem(
        draw.choice([2, 7, 16, 30, 48, 64, 136]),
        kernel,
        stride=[draw.randint(1, 4) for _ in kernel],
        padding=[[draw.randrange(k), draw.randrange(k)] for k in kernel],
        padding_mode=draw.choice(["zeros"] * 6 + ["reflect", "replicate", "circular"]),
    )
    arch = draw.choice(["sm_75", "sm_80", "sm_80", "sm_90"])
    dtype = "float16" if arch == "sm_75" else draw.choice(["float16", "bfloat16", "tfloat32"])
    spec = spec_of([2, draw.randint(1, 4), *sizes], first, dtype=dtype, layout=draw.choice(LAYOUTS))
    schedule = draw.choice(Stem().schedules(lowered(spec, arch).tasks[0]))
    verify(spec, arch, schedule=schedule, batch=draw.randint(1, 3))
