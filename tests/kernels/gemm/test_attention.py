"""Attention's kernels, at their tiles' edges."""

import numpy as np
import pytest

import convgen
from benchmarks.families import SAMPLES
from convgen.errors import SpecError
from convgen.explain.receptive_field import receptive_fields
from convgen.frontends.spec.build import build_spec
from convgen.kernels.gemm.attention.tiling import AttentionSchedule
from tests.support import layer, lowered, spec_of, verify


def attention(queries, keys, depth, columns=None, heads=(2, 2), mask=None, dtype="float16", **keys_):
    """A `mask` is its type, and its shape past the batch."""
    inputs = {
        "q": [1, heads[0], queries, depth],
        "k": [1, heads[1], keys, depth],
        "v": [1, heads[1], keys, columns or depth],
        **({"mask": [1, *mask[1:]]} if mask else {}),
    }
    return {
        "inputs": inputs,
        "dtype": dtype,
        "input_dtype": {"mask": mask[0]} if mask else dtype,
        "layout": "channels_first",
        "layers": [layer("attention", *inputs, name="attended", **keys_)],
    }


def is_clean(verified):
    launches = [launch for group in verified.lowered.program.groups for launch in group.launches]
    spills = sum(verified.binary.usage(launch.kernel).spill_bytes for launch in launches)
    return not spills and not any(counted.main_loop_bank_conflicts for counted in verified.counters[:1])


CASES = {
    "edges": (attention(65, 97, 40), "sm_80", AttentionSchedule(64, 32, 48, 48, 32)),
    "causal groups": (
        attention(70, 50, 32, 24, heads=(4, 2), is_causal=True, dtype="bfloat16"),
        "sm_90",
        AttentionSchedule(32, 16, 32, 32, 16),
    ),
    "split, with empty splits": (
        attention(20, 90, 16, is_causal=True, mask=("bool", 1, 20, 90), activation="relu"),
        "sm_90",
        AttentionSchedule(16, 16, 16, 16, 16, splits=3),
    ),
    "tfloat32": (attention(17, 41, 24, mask=("float32", 2, 1, 41), dtype="tfloat32"), "sm_80", None),
    "float32": (attention(17, 41, 20, 6, scale=-0.3, dtype="float32"), "sm_80", None),
    "a head of 512": (
        attention(33, 40, 512, heads=(1, 1)),
        "sm_90",
        AttentionSchedule(32, 32, 512, 512, 16, 4),
    ),
    "a head in parts": (attention(9, 20, 72, 40), "sm_80", AttentionSchedule(16, 16, 32, 32, 16, 2, 2)),
    "odd, on Turing": (attention(5, 19, 7, 3, mask=("float16", 1, 5, 19)), "sm_75", None),
}


QUICK = ("edges", "split, with empty splits", "a head in parts", "float32")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c not in QUICK)) for c in CASES]
)
def test_agrees_with_the_oracle(case):
    spec, arch, schedule = CASES[case]
    verified = verify(spec, arch, schedule=schedule, batch=2)
    assert verified.families == ["plain_attention" if case == "float32" else "attention"]
    assert bool(verified.counters[0].count("mma")) == (case != "float32")
    assert is_clean(verified)


@pytest.mark.parametrize("splits", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_row_that_is_wholly_masked_gives_zeros_and_a_late_key_is_not_lost(splits):
    random = np.random.default_rng(0)
    inputs = {
        name: random.standard_normal((1, 2, length, 16)).astype(np.float16)
        for name, length in zip("qkv", (3, 40, 40), strict=True)
    }
    mask = np.full((1, 1, 3, 40), -np.inf, np.float32)
    mask[..., 1, 39], mask[..., 2, :] = 0, np.finfo(np.float32).min
    spec, schedule = (
        attention(3, 40, 16, mask=("float32", 1, 3, 40)),
        AttentionSchedule(16, 16, 16, 16, 16, splits=splits),
    )
    y = verify(spec, schedule=schedule, inputs={**inputs, "mask": mask}).outputs()["attended"]
    assert not y[:, :, 0].any()
    np.testing.assert_array_equal(y[:, :, 1], inputs["v"][:, :, 39])
    np.testing.assert_allclose(y[:, :, 2], inputs["v"].mean(2, dtype=float), atol=1e-3)


@pytest.mark.slow
def test_views_of_one_tensor_are_read_where_they_lie():
    layers = [
        layer("reshape", shape=[3, 24, 40]),
        layer("transpose", dim0=2, dim1=3, name="heads"),
        *(layer("slice", "heads", axis=1, start=i, stop=i + 1, name=name) for i, name in enumerate("qkv")),
        layer("attention", "q", "k", "v"),
        layer("transpose", dim0=2, dim1=3),
        layer("relu"),
    ]
    verified = verify(
        {"input": [2, 72, 40], "dtype": "float16", "layout": "channels_first", "layers": layers}
    )
    assert verified.families == ["attention", "elementwise"]
    assert is_clean(verified)


@pytest.mark.parametrize("typical", [20, pytest.param(600, marks=pytest.mark.slow)])
def test_one_kernel_takes_every_named_length(typical):
    spec = attention("l", "s", 16, heads=(2, 1), mask=("bool", 1, "l", "s"), is_causal=typical < 100)
    verified = verify(
        spec | {"sizes": {"l": 20, "s": typical}}, sizes=[{"l": 1, "s": 1}, {"l": 67, "s": 133}]
    )
    assert verified.families == ["attention"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("arch", "depth"), [("sm_75", 512), ("sm_80", 64), ("sm_90", 1100)])
def test_memory_grows_with_the_length_and_not_its_square(dtype, arch, depth):
    program = lowered(attention(65536, 65536, depth, heads=(1, 1), dtype=dtype), arch).program
    assert (
        max(buffer.size(batch=1) for buffer in program.buffers.values())
        == 65536 * depth * np.dtype(dtype).itemsize
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_probes_of_every_scale_with_nans_and_infinities(dtype):
    spec = attention(20, 36, 8, mask=(dtype, 1, 20, 36), is_causal=True, dtype=dtype)
    assert (report := convgen.compile(spec, device="emulator").check()).ok, str(report)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (attention(4, 5, 8, heads=(3, 2)), "whose heads divide the queries'"),
        (attention(4, 5, 8, mask=("bool", 4, 5)), "give it as many axes"),
        (attention(4, 5, 8, mask=("int32", 1, 4, 5)), "the mask is int32"),
        (attention(4, 5, "e") | {"sizes": {"e": 8}}, "key 'scale': missing"),
    ],
)
def test_errors(spec, message):
    with pytest.raises(SpecError, match=message):
        build_spec(spec)


def test_a_query_sees_every_key_but_only_its_own_row_of_queries():
    inputs = {"q": [1, 2, 6, 8], "k": [1, 2, 5, 8], "v": [1, 2, 5, 8]}
    for first, jump in (("q", (1, 0)), ("k", (0, 0)), ("v", (0, 1))):
        spec = attention(6, 5, 8) | {"inputs": {first: inputs[first]} | inputs}
        assert receptive_fields(build_spec(spec).graph)["attended"].jump == jump


def test_the_sample_of_split_keys_splits_them():
    (sample,) = (each for each in SAMPLES if each.name == "attention_split")
    assert lowered(sample.spec).program.groups[0].schedule["splits"] > 1


def test_a_fixed_batch_may_have_named_lengths():
    attend = {"op": "attention", "from": ["input"] * 3}
    verify(
        spec_of([1, 2, "length", 16], attend, fixed_batch=True, sizes={"length": 24}), sizes=[{"length": 5}]
    )
