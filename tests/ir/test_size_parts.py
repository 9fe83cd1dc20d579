"""A size is taken apart, named and read back without a change of value."""

from hypothesis import given
from hypothesis import strategies as st

from convgen.ir.named_sizes import NamedSize
from convgen.ir.size import BATCH, Size, maximum
from convgen.ir.size_parsing import parse_size
from convgen.ir.size_parts import never_passes
from convgen.program.shorthand import Shorthand
from tests.support import layer, lowered, spec_of

H, W = NamedSize("h", 8, multiple_of=4).size, NamedSize("w", 8).size
PROGRAM = lowered(spec_of([1, 2, "h", "w"], layer("relu"), sizes={"h": 8, "w": 8})).program


def combined(parts):
    steps = st.sampled_from([Size.__add__, Size.__sub__, Size.__mul__, maximum])
    divisions = st.sampled_from([Size.__floordiv__, Size.__mod__, Size.tiles])
    pairs = st.tuples(steps, parts, parts) | st.tuples(divisions, parts, st.integers(2, 9))
    return pairs.map(lambda step: step[0](step[1], step[2]))


sizes = st.recursive(
    st.sampled_from([H, W, H - 3, W * 2 - 1, Size.of(-2), Size.of(6)]), combined, max_leaves=5
)
values = st.fixed_dictionaries({"h": st.integers(1, 9).map(lambda n: 4 * n), "w": st.integers(1, 40)})


@given(sizes, sizes, values)
def test_the_shorthand_has_the_same_values(a, b, at):
    written = [a, b, a * b, BATCH * a + b, (BATCH * (a + H) * b).tiles(8) if (a + H) * b else a]
    short, known = Shorthand(PROGRAM, written), {"batch": 3, **at}
    for name, text in short.definitions.items():
        known[name] = parse_size(text, known)
    assert [parse_size(short(size), known) for size in written] == [size(batch=3, **at) for size in written]


@given(sizes, sizes, values)
def test_a_proved_order_holds(a, b, at):
    assert not never_passes(a, b) or a(**at) <= b(**at)


def test_products_are_written_and_ordered_by_their_factors():
    assert Shorthand(PROGRAM, [])((H - 2) * (W - 2) * 5) == "(h / 2 - 1) * (w - 2) * 10"
    assert never_passes(H * W.tiles(4) * 8, H * W.tiles(2) * 8)
    assert not never_passes(H * W.tiles(4) * 16, H * W.tiles(2) * 8)
