from itertools import pairwise

import pytest

from convgen.errors import SpecError
from convgen.frontends.overrides import with_input
from convgen.frontends.spec.build import build_spec
from convgen.program.records import Divisor
from convgen.runtime.extents import ExtentFinder
from tests.support import conv, lowered, spec_of, verify

PICTURE = [2, 3, "height", "width"]


def direct(*arguments, **keys):
    return conv(*arguments, algorithm="direct", **keys)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_one_net_serves_every_size(layout):
    layers = [
        direct(8, 3, padding="same", stride=2, activation="relu"),
        direct(6, 3, padding=1),
        direct(4, 4, op="conv_transpose", stride=2, padding=1),
    ]
    spec = spec_of(PICTURE, *layers, layout=layout, sizes={"height": 16, "width": 12})
    verify(spec, sizes=[{"height": h, "width": w} for h, w in [(1, 1), (7, 10), (16, 12), (2, 33)]])


def test_a_promise_or_a_rule_that_a_call_breaks_is_named():
    sizes = {"height": {"typical": 16, "max": 64, "multiple_of": 4}, "width": 12}
    program = lowered(spec_of(PICTURE, direct(8, 5, name="first"), sizes=sizes)).program
    for shape, message in [
        ((2, 3, 18, 12), "height is 18, but it must be a multiple of 4"),
        ((2, 3, 68, 12), "height is 68, but it may be at most 64"),
        ((2, 3, 16, 4), "width is 4, but layer 'first' needs a result that is not empty.*; 5 would do"),
        ((2, 3, 64, 2**24), "must fit 32-bit indices"),
    ]:
        with pytest.raises(SpecError, match=message):
            program.sizes_in({"input": shape})
    assert program.sizes.nearest({"height": 1, "width": 1}) == {"height": 8, "width": 5}


def test_no_weight_depends_on_a_named_size():
    with pytest.raises(SpecError, match="no weight's shape may depend on a named size"):
        build_spec(spec_of([1, 3, "length"], {"op": "linear", "out_features": 2}, sizes={"length": 8}))


def test_buffers_that_live_together_never_overlap():
    layers = [direct(c, 3, padding=1, stride=s) for c, s in [(8, 1), (64, 2), (16, 2), (256, 2), (4, 1)]]
    program = lowered(spec_of(PICTURE, *layers, sizes={"height": 64, "width": 64})).program
    for height, width in [(1, 1), (1, 999), (65, 31)]:
        sized = program.at({"height": height, "width": width})
        for group in sized.groups:
            buffers = [sized.buffers[name] for name in group.buffers if name.startswith("workspace")]
            spans = sorted((each.offset(batch=3), (each.offset + each.size)(batch=3)) for each in buffers)
            assert all(end <= start for (_, end), (start, _) in pairwise(spans))
            assert spans[-1][1] <= sized.workspace_bytes(3)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**16 + 1, 2**30 - 1, 2**30])
def test_a_multiplier_and_a_shift_divide_exactly(divisor):
    _, multiplier, shift = Divisor.fields(divisor)
    last = (2**31 - 1) // divisor * divisor
    assert multiplier < 2**32
    for n in (0, 1, divisor - 1, divisor, last - 1, last, 2**31 - 1):
        assert ((n * multiplier >> 32) + n) >> shift == n // divisor


def test_the_sizes_can_limit_the_batch():
    spec = spec_of([2, 3, "length"], {"op": "relu"}, sizes={"length": 8}, require=["batch <= 30 // length"])
    finder = ExtentFinder(lowered(spec).program)
    assert finder.require({"input": (6, 3, 5)}).sizes == (6, 5)
    with pytest.raises(SpecError, match=r"batch is 7 and length is 5, but .* at most 6 samples"):
        finder.require({"input": (7, 3, 5)})
    assert build_spec(spec).at({"length": 30}).graph.batches.most == 1
    assert build_spec(with_input(spec, (2, 3, 10))).graph.batches.most == 3
    with pytest.raises(SpecError, match="does not hold"):
        build_spec(with_input(spec, (4, 3, "length")))


def test_a_number_takes_a_names_place_in_a_norm():
    norm = {"op": "layer_norm", "normalized_shape": ["length"], "elementwise_affine": False}
    spec = with_input(spec_of([2, 3, "length"], norm, sizes={"length": 8}), (2, 3, 5))
    assert build_spec(spec).graph["0"].shape == (2, 3, 5)


@pytest.mark.parametrize("step", [4096, -4096])
def test_a_long_step_over_one_cell_must_fit_an_int(step):
    layers = [{"op": "slice", "axis": 2, "step": step}, {"op": "tanh"}]
    sizes = lowered(spec_of(PICTURE, *layers, sizes={"height": 8, "width": 8})).program.sizes
    assert sizes.allow({"height": 4097, "width": 2**16})
    with pytest.raises(SpecError, match="a slice's step must fit"):
        sizes.require({"height": 1, "width": 2**20})
