"""`input=` and `sizes=` in place of a spec's own."""

import pytest

from convgen import SpecError
from convgen.api import read_model

CONV = [{"op": "conv", "out_channels": 2, "kernel_size": 1}]
NAMED = {
    "input": [1, 2, "height", "Width"],
    "sizes": {"height": {"typical": 8, "multiple_of": 4}, "width": 6},
    "require": ["height >= width"],
    "layers": [{"op": "reshape", "name": "height", "shape": [2, "height * width"]}],
}


def test_a_fixed_spec_gains_names():
    tables = read_model({"input": [1, 2, 4], "layers": CONV}, (1, 2, "length"), sizes={"Length": 9}).tables
    assert (tables["input"], tables["sizes"]) == ((1, 2, "length"), {"length": {"typical": 9}})


def test_a_new_typical_value_keeps_the_promises():
    assert read_model(NAMED, sizes={"height": 16}).tables["sizes"]["height"] == {
        "typical": 16,
        "multiple_of": 4,
    }


def test_a_lost_name_stands_for_what_took_its_place():
    tables = read_model(NAMED, (1, 2, 12, "across")).tables
    assert (tables["sizes"], tables["require"]) == ({"across": 6}, ["12 >= across"])
    assert tables["layers"] == [{"op": "reshape", "name": "height", "shape": [2, "12 * across"]}]


def test_a_number_in_place_of_a_name_keeps_its_promises():
    with pytest.raises(SpecError, match="height is 10, but it must be a multiple of 4"):
        read_model(NAMED, (1, 2, 10, 6))
