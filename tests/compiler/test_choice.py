import pytest

from convgen.compiler.lowering.choice import candidates, choose
from convgen.compiler.lowering.ranking import bid_of, bids_for
from convgen.kernels.core.cost import floor_us
from convgen.kernels.registry import FAMILIES
from tests.support import conv, lowered, spec_of

X = [32, 64, 28, 28]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize(
    "tested", [conv(64, 3, padding=1), conv(64, 5, groups=64), conv(32, 4, op="conv_transpose", stride=2)]
)
def test_the_lowest_estimate_wins_and_says_what_it_beat(tested, arch):
    (task,) = lowered(spec_of(X, tested), arch).tasks
    bids = [bid_of(task, each.family, each.schedule) for each in candidates(task)]
    chosen = choose(task)
    us = bid_of(task, chosen.family, chosen.schedule).us
    assert floor_us(task) < us == min(bid.us for bid in bids)
    assert f"estimated at {us:.1f} us" in chosen.reason
    for rival in {bid.family.name for bid in bids} - {chosen.family.name, "im2col"}:
        assert f" for {rival}" in chosen.reason


def test_layers_of_one_shape_are_ranked_once():
    same, other = conv(64, 3, padding=1), conv(64, 3, padding=1, activation="gelu")
    tasks = lowered(spec_of(X, same, same, other)).tasks
    families = tuple(family for family in FAMILIES if isinstance(tasks[0].op, family.ops))
    first, second, third = (bids_for(task, families) for task in tasks)
    assert first is second and first != third
