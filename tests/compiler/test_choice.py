from math import inf

import pytest

from convgen.compiler.lowering.choice import candidates, choose
from convgen.compiler.lowering.estimate import nodes_us, tasks_us
from convgen.compiler.lowering.ranking import bid_of, bids_for
from convgen.frontends.spec.build import build_spec
from convgen.kernels.core.cost import floor_us
from convgen.kernels.registry import FAMILIES
from convgen.program.target import PORTABLE
from tests.support import conv, layer, lowered, spec_of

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


def test_a_pass_is_told_what_lowering_will_estimate():
    spec = spec_of(X, conv(44, 3), layer("max_pool", kernel_size=2), conv(16, 1))
    graph = build_spec(spec).graph
    assert nodes_us(graph, list(graph), PORTABLE) == pytest.approx(tasks_us(lowered(spec).tasks), rel=0.01)


def test_nodes_that_no_kernel_takes_are_infinitely_slow():
    graph = build_spec(spec_of(X, conv(64, 3, algorithm="wgmma"))).graph
    assert nodes_us(graph, list(graph), PORTABLE) == inf
