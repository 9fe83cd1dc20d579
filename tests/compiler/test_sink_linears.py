import pytest

from tests.support import layer, lowered, spec_of, verify

LAST, FIRST = layer("transpose", dims=[0, 2, 3, 1]), layer("transpose", dims=[0, 3, 1, 2])


def test_what_follows_the_transpose_becomes_the_epilogue():
    linear = layer("linear", out_features=8, algorithm="direct")
    layers = LAST, linear, layer("add", "1", "0"), FIRST, layer("add", "3", "input")
    spec = spec_of([2, 8, "height", 5], *layers, sizes={"height": 3})
    (group,) = verify(spec, sizes=[{"height": 1}, {"height": 8}]).lowered.program.groups
    assert group.layers == tuple("1234")


@pytest.mark.parametrize(
    ("back", "outputs"), [(FIRST, ["1", "3"]), (layer("transpose", dims=[0, 3, 2, 1]), ["3"])]
)
def test_a_layer_stays_if_another_reads_it_or_its_pixels_move(back, outputs):
    layers = LAST, layer("linear", out_features=8), back, layer("add", "2", "input")
    groups = lowered(spec_of([2, 8, 5, 5], *layers, outputs=outputs)).program.groups
    assert ("1",) in [group.layers for group in groups]


@pytest.mark.parametrize("tokens", [4, 8])
def test_a_copy_of_the_transposed_input_is_checked_as_that_input(tokens):
    layers = layer("linear", out_features=8), layer("transpose", dims=[0, 2, 1]), layer("relu")
    copy, product = verify(spec_of([2, tokens, 8], *layers)).lowered.program.groups
    assert (copy.holds, copy.result.shape) == ("input", (2, tokens, 8))
    assert product.layers == tuple("012")
