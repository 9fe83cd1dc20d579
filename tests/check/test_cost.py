"""A check's work follows the elements, however many layers share one tensor."""

import tracemalloc

import pytest

import convgen
from convgen import oracle
from convgen.emulator.heap import Allocation
from tests.support import layer, spec_of

PARTS = 40
SHAPE = (1, 8, 16, 16)
PART_BYTES = 8 * 16 * 16 * 2


def bytes_read(net, monkeypatch):
    sizes, read_rows = [], Allocation.read_rows

    def counting(*arguments):
        sizes.append((data := read_rows(*arguments)).size)
        return data

    monkeypatch.setattr(Allocation, "read_rows", counting)
    assert net.check()
    return sum(sizes)


@pytest.mark.parametrize(
    ("layout", "axis"), [("channels_last", 1), ("channels_first", 1), ("channels_last", 2)]
)
def test_a_part_of_a_concat_is_read_without_the_rest(layout, axis, monkeypatch):
    parts = [layer("relu", "input", name=f"part{i}") for i in range(PARTS)]
    spec = spec_of(SHAPE, *parts, layer("concat", *(p["name"] for p in parts), axis=axis), layout=layout)
    assert bytes_read(convgen.compile(spec, device="emulator"), monkeypatch) < 4 * PARTS * PART_BYTES


def test_a_slice_is_checked_without_the_rest(monkeypatch):
    layers = [layer("concat", *["input"] * PARTS, name="whole")]
    for i in range(PARTS):
        layers += [
            layer("slice", "whole", axis=1, start=8 * i, stop=8 * i + 8),
            layer("relu", name=f"part{i}"),
        ]
    net = convgen.compile(
        spec_of(SHAPE, *layers, outputs=[f"part{i}" for i in range(PARTS)]), device="emulator"
    )
    peaks, expect = [], oracle.expect

    def measuring(*arguments):
        tracemalloc.start()
        expected = expect(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return expected

    monkeypatch.setattr(oracle, "expect", measuring)
    assert net.check()
    assert sorted(peaks)[-10] < 8 * PARTS * PART_BYTES // 2  # the whole, in float64
