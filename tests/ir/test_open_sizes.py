import operator
import pickle
import random

import pytest

from convgen.ir.shapes import common_factor, larger, smaller
from convgen.ir.size import Size, Undecided
from convgen.ir.size_parsing import parse_size

H = Size.named("h", 1, 4096, typical=64)
W = Size.named("w", 16, 4096, multiple_of=16, typical=32)


def test_promises_and_rounding_are_seen_through():
    assert W // 2 * 2 == W and str(W // 2) == "w / 2"
    assert (H - H // 2 * 2).bounds == (0, 1)
    assert common_factor(H + -H % 16, 64) == common_factor(H + (16 - H % 16) % 16, 64) == 16
    assert (H.tiles(2).alias("A") * 2 - H.alias("B")).bounds == (0, 1)


def test_an_order_is_given_only_where_it_always_holds():
    assert H > 0 and W >= 16 and H // 2 < H + 1
    with pytest.raises(Undecided):
        assert H > 1


def test_random_formulas_agree_with_ints():
    draw = random.Random(0)
    for _ in range(300):
        values = {"h": draw.choice([1, 2, 7, 4096]), "w": draw.choice([16, 48, 4096])}
        pool = [(H, values["h"]), (W, values["w"])]
        for _ in range(5):
            (a, x), (b, y), n = draw.choice(pool), draw.choice(pool), draw.randint(1, 20)
            either = draw.choice([operator.add, operator.sub, smaller, larger])
            by_number = draw.choice([operator.floordiv, operator.mod, operator.mul, operator.sub])
            size, value = draw.choice([(either(a, b), either(x, y)), (by_number(a, n), by_number(x, n))])
            if not Size.of(size).is_open:
                assert size == value
                continue
            assert size(**values) == value and size.least <= value <= size.most
            assert parse_size(str(size), (H, W))(**values) == value
            assert pickle.loads(pickle.dumps(size)) == size
            pool.append((size, value))


@pytest.mark.parametrize("text", ["-8 % h", "-8 % (h + 1) + w", "h + 7 % -2", "(5 - h) % w"])
def test_a_remainder_of_a_negative_number_is_pythons(text):
    size = parse_size(text, (H, W))
    for values in ({"h": 1, "w": 16}, {"h": 5, "w": 32}, {"h": 99, "w": 16}):
        assert size.least <= size(**values) == eval(text, {}, values) <= size.most
