import operator
import random
import shutil
import subprocess
from math import inf

import pytest

from convgen.ir.shapes import ceil_div
from convgen.ir.size import BATCH, Size, maximum, minimum
from convgen.ir.size_parsing import parse_size

H, W = Size.named("h", 1, 40), Size.named("w", 2)
NAMES = (BATCH, H, W)
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    *((function, function) for function in (operator.floordiv, operator.mod, ceil_div)),
    (minimum, min),
    (maximum, max),
]


def drawn(dice, depth):
    """A size, and the same arithmetic on ints."""
    if depth == 0 or dice.random() < 0.15:
        leaf = dice.choice([*NAMES, dice.randint(1, 9), dice.choice([2, 4, 8])])
        return Size.of(leaf), lambda values: values.get(str(leaf), leaf)
    on_sizes, on_ints = dice.choice(OPERATIONS)
    (a, first), (b, second) = drawn(dice, depth - 1), drawn(dice, dice.randrange(depth))
    return on_sizes(a, b), lambda values: on_ints(first(values), second(values))


@pytest.fixture(scope="module")
def cases():
    dice, found = random.Random(0), []
    while len(found) < 600:
        values = {"batch": dice.randint(0, 9), "h": dice.randint(1, 40), "w": dice.randint(2, 50)}
        try:
            size, plain = drawn(dice, 4)
            found.append((size, values, plain(values)))
        except (ValueError, ZeroDivisionError):  # a division of what may be negative, or by zero
            continue
    return found


def test_simplifying_keeps_the_value_within_the_bounds(cases):
    for size, values, expected in cases:
        assert size(**values) == expected, size
        assert size.least <= expected <= size.most, size
        assert size.given(h=values["h"])(**values) == expected, size


def test_the_text_reads_back(cases):
    for size, _, _ in cases:
        assert parse_size(str(size), NAMES) == size


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_text_means_the_same_in_c(cases, tmp_path):
    lines = [
        "using I = long long;",
        "constexpr I ceil_div(I a, I b) { return (a + b - 1) / b; }",
        "constexpr I min(I a, I b) { return a < b ? a : b; }",
        "constexpr I max(I a, I b) { return a < b ? b : a; }",
    ]
    for index, (size, values, expected) in enumerate(cases):
        names = ", ".join(f"{name} = {value}" for name, value in values.items())
        lines.append(f"namespace n{index} {{ constexpr I {names}; static_assert(({size}) == {expected}); }}")
    (tmp_path / "sizes.cpp").write_text("\n".join(lines))
    subprocess.run(["g++", "-std=c++17", "-fsyntax-only", tmp_path / "sizes.cpp"], check=True)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((H - 1) // 2 + 1, ceil_div(H, 2)),
        (H.tiles(2).tiles(2), H.tiles(4)),
        (2 * H // 4, H // 2),
        (BATCH * H * W * 6 // (W * 3), 2 * H * BATCH),
        ((H + 1) * (W + 1), 1 + W + H + W * H),
        (H * 8 % 4, 0),
        (H // 64, 0),
        (H % 64, H),
        (minimum(H, 40), H),
        (maximum(BATCH * 3, BATCH * 2), BATCH * 3),
        (minimum(H, W), minimum(W, H)),
    ],
)
def test_two_ways_to_one_size_are_equal(first, second):
    assert first == second and hash(first) == hash(second)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (Size.of(200704), "200704"),
        (BATCH - BATCH, "0"),
        ((BATCH * 49).tiles(128) * 2, "ceil_div(batch * 49, 128) * 2"),
        (W // 56 % 56 * 64 + H, "w / 56 % 56 * 64 + h"),
        (3 - H, "3 - h"),
        (minimum(132, BATCH), "min(batch, 132)"),
    ],
)
def test_it_prints_as_a_person_writes(size, text):
    assert str(size) == text


def test_bounds_follow_from_the_names():
    assert (H.tiles(16) * 16).bounds == (16, 48)
    assert (BATCH * H - 1).bounds == (-1, inf)


def test_only_a_constant_is_an_int():
    assert int(BATCH.given(batch=3) * 2) == 6
    with pytest.raises(ValueError, match="known only at a call"):
        int(BATCH)


@pytest.mark.parametrize("text", ["", "depth", "h ** 2", "1.5", "h / 0", "exit(1, 2)", "h.real", "(" * 999])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text, NAMES)
