"""`check` refuses what would exhaust the host, so its estimate must cover what the oracle takes."""

import tracemalloc

import pytest

import convgen
from convgen import oracle
from convgen.check import seeded_inputs
from convgen.check.whole_net import oracle_bytes
from convgen.checkpoint import seeded_checkpoint
from convgen.frontends.spec.build import build_spec
from tests.kernels.gemm.test_attention import attention
from tests.support import conv, layer, spec_of


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(
            (1, 32, 64, 64), layer("group_norm", num_groups=4, activation="silu"), conv(32, 3, padding=1)
        ),
        attention(200, 200, 8, mask=("bool", 1, 1, 200)),
    ],
)
def test_the_estimate_is_a_little_above_the_oracles_peak(spec):
    graph = build_spec(spec).graph
    inputs, weights = seeded_inputs(graph, 1), seeded_checkpoint(graph.stored_weights, graph.dtype)
    tracemalloc.start()
    try:
        oracle.expect(graph, *graph.outputs.values(), inputs, weights)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= oracle_bytes(graph, 1) <= 2 * peak


def test_attention_whose_scores_the_host_cannot_hold_is_refused():
    net = convgen.compile(attention(2**19, 2**19, 1, heads=(1, 1)), device="emulator")
    with pytest.raises(convgen.SpecError, match="out of host memory"):
        net.check()
