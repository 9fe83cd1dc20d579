"""What `check` needs of a GPU, which has no bounds to fault on and no memory to look into."""

from dataclasses import replace

import pytest

import convgen
from convgen.net.net import Net
from tests.standin.harness import ONE, SHAPE
from tests.standin.system import system
from tests.support import conv, layer, spec_of

standin = pytest.mark.standin


def edited(spec, old, new):
    net = convgen.compile(spec)
    assert old in net.source
    return Net(replace(net.compilation, source=net.source.replace(old, new)), net.device, None)


@standin
def test_probes_reach_a_limit_on_a_gpu():
    report = edited(
        spec_of(SHAPE, conv(4, 1, algorithm="direct", activation="relu6")), "6.0f", "6e4f"
    ).check()
    assert report.verdict.startswith("FAILED on a GPU") and "probing inputs" in report.verdict


@standin
def test_a_write_past_a_buffer_is_seen_where_nothing_faults():
    stray = "    if (batch > 2 && blockIdx.x + threadIdx.x == 0) output[batch * 60] = input[0];\n"
    report = edited(ONE, "    const int index =", stray + "    const int index =").check()
    assert "writes outside its buffers" in report.verdict


@standin
def test_the_parts_of_a_concat_move_as_rows():
    parts = [layer("relu", "input", name="a"), layer("tanh", "input", name="b")]
    assert convgen.compile(spec_of(SHAPE, *parts, layer("concat", "a", "b"), layer("softmax"))).check()
    assert system.calls["cuMemcpy2DAsync"]
