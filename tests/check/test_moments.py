"""A norm's moments are no layer, but are held to the oracle all the same."""

import re

import pytest

import convgen
from convgen.nvrtc import compile_cuda
from tests.support import conv, layer, spec_of

NORM = layer("group_norm", num_groups=2, eps=1e-12, activation="relu", name="norm")
SPEC = spec_of((2, 8, 6, 6), conv(8, 3, groups=8, bias=False, algorithm="depthwise"), NORM, dtype="float32")


def test_a_folder_with_moments_passes(tmp_path):
    folder = convgen.compile(SPEC, device="emulator", arch="sm_80").build(tmp_path)
    net = convgen.load(folder, device="emulator")
    assert [group.gives_moments for group in net.program.groups] == [True, False]
    assert (report := net.check()), str(report)


@pytest.mark.parametrize(
    ("old", "new", "culprit", "by_a_probe"),
    [
        (r"i < count; i \+= TEAM", "i < count - 1; i += TEAM", "norm:moments", False),
        (r"1e-12f", "1e-10f", "norm:moments", True),
        (r"norm_weight\[channel\]", "fabsf(norm_weight[channel])", "norm:moments", True),
        (
            r"value = relu\(value\);",
            "value = each<WIDTH>([&](int i) { return fmaxf(value[i], 0); });",
            "norm",
            True,
        ),
    ],
)
def test_wrong_moments_and_wrong_readers_are_found(old, new, culprit, by_a_probe):
    net = convgen.compile(SPEC, device="emulator", arch="sm_80")
    source, count = re.subn(old, new, net.source)
    assert count
    net.binary = compile_cuda(source, "sm_80")
    failure = net.check().first_failure
    assert (failure.name, "probing" in failure.detail) == (culprit, by_a_probe)
