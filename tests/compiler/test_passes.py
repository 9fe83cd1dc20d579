import numpy as np
import pytest

from benchmarks.random_specs import (
    arithmetic,
    pool,
    random_spec,
    rearrange,
    residual,
    transposed,
)
from benchmarks.random_specs import conv as any_conv
from convgen import oracle
from convgen.check import seeded_inputs
from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.compiler.passes.pipeline import ALL_PASSES, REQUIRED, run_passes
from convgen.frontends.spec.build import build_spec
from convgen.ir.verify import BrokenGraph
from convgen.nvrtc import compile_cuda
from convgen.runtime.emulated import EmulatedDevice
from convgen.runtime.executor import Executor
from tests.support import conv, layer, lowered, spec_of, verify

X = [2, 8, 5, 6]


def same(name, **keys):
    """`direct` compiles fastest, and the passes treat every family alike."""
    return conv(8, 3, name=name, padding=1, algorithm="direct", **keys)


def groups_of(result):
    return [group.layers for group in result.program.groups]


def test_batch_norm_bias_residual_and_activation_fuse_into_the_convolution():
    spec = spec_of(X, same("c"), layer("batch_norm"), layer("add", "input", "1"), layer("relu"))
    assert groups_of(verify(spec).lowered) == [("c", "1", "2", "3")]


def test_a_chain_of_elementwise_layers_is_one_kernel():
    chain = [layer("batch_norm"), layer("silu"), layer("sub", "input", "1"), layer("mul", "2", "input")]
    assert groups_of(verify(spec_of(X, *chain)).lowered) == [("0", "1", "2", "3")]


def test_a_value_whose_two_readers_meet_again_is_fused():
    spec = spec_of(X, same("y"), layer("relu"), layer("add", "1", "y"))
    assert groups_of(verify(spec).lowered) == [("y", "1", "2")]
    assert groups_of(lowered(spec | {"outputs": ["1", "2"]})) == [("y",), ("1",), ("2",)]


def test_an_output_counts_as_a_reader():
    spec = spec_of(X, same("y"), layer("batch_norm", name="z"), outputs=["y", "z"])
    assert groups_of(verify(spec).lowered) == [("y",), ("z",)]


def test_a_value_added_to_itself_is_fused():
    assert groups_of(verify(spec_of(X, same("y"), layer("add", "y", "y"))).lowered) == [("y", "1")]


def test_the_epilogue_keeps_its_order():
    layers = [
        same("a", activation="relu"),
        layer("add", "a", "input", name="before"),
        same("b", weights="a", **{"from": "input"}),
        layer("add", "b", "input", name="after", activation="relu"),
    ]
    assert len(verify(spec_of(X, *layers, outputs=["before", "after"])).families) == 2


def test_folding_leaves_a_shared_weight_alone():
    layers = [same("a"), layer("batch_norm", name="n"), same("b", weights="a", **{"from": "input"})]
    assert groups_of(verify(spec_of(X, *layers, outputs=["n", "b"])).lowered) == [("a", "n"), ("b",)]


def test_batch_norm_is_not_folded_through_an_activation():
    (group,) = verify(spec_of(X, same("c", activation="relu"), layer("batch_norm"))).lowered.program.groups
    assert not group.rewrites_weights


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize("groups", [1, 2])
def test_batch_norm_folds_along_the_output_channels(op, groups):
    spec = spec_of(X, same("c", op=op, groups=groups, bias=False), layer("batch_norm", name="n", eps=0.5))
    graph = build_spec(spec).graph
    weights = seeded_checkpoint(graph.stored_weights, graph.dtype)
    weights["n.weight"] = np.linspace(-2, 1.5, 8)
    (group,) = verify(spec, weights=weights).lowered.program.groups
    assert group.rewrites_weights


def test_zero_padding_is_not_merged_into_a_max_pool():
    spec = spec_of(X, layer("pad", padding=1), layer("max_pool", kernel_size=3))
    assert len(verify(spec, inputs={"input": np.full(X, -1.0)}).families) == 2


def test_concat_inputs_are_written_in_place_and_read_from_there():
    layers = [same("a"), same("b"), layer("concat", "a", "b", name="both"), same("c"), layer("add", "c", "a")]
    assert groups_of(verify(spec_of(X, *layers)).lowered) == [("a",), ("b",), ("c", "4")]


def test_a_value_joined_to_itself_is_copied_once():
    assert groups_of(verify(spec_of(X, same("a"), layer("concat", "a", "a"))).lowered) == [("a",), ()]


def test_nested_concats_and_an_input_among_them():
    layers = [same("a"), same("b"), layer("concat", "a", "b"), layer("concat", "input", "2"), same("c")]
    assert groups_of(verify(spec_of(X, *layers)).lowered) == [("a",), ("b",), (), ("c",)]


def test_dead_layers_are_dropped():
    spec = spec_of(X, same("dead"), layer("relu", "input", name="live"))
    assert groups_of(lowered(spec)) == [("live",)]


def test_layouts_are_converted_only_at_the_edges():
    layers = [conv(16, 3), layer("max_pool", kernel_size=2), conv(16, 1), conv(16, 3, padding=1)]
    result = lowered(spec_of([1, 16, 12, 12], *layers, layout="channels_first"), fusing="none")
    assert groups_of(result) == [(), ("0",), ("1",), ("2",), ("3",), ()]


def test_layers_of_one_shape_share_a_kernel():
    result = lowered(spec_of(X, *[conv(8, 3, padding=1)] * 4))
    assert len({launch.kernel for launch in result.program.launches}) == 1


def test_passes_leave_their_argument_alone():
    spec = spec_of(X, same("c"), layer("batch_norm"), layer("concat", "1", "input"), layout="channels_first")
    graph = build_spec(spec).graph
    run_passes(graph, ALL_PASSES)
    assert graph == build_spec(spec).graph


def test_the_verifier_catches_a_pass_that_breaks_the_graph():
    graph = build_spec(spec_of(X, layer("relu"), layer("tanh"))).graph
    with pytest.raises(BrokenGraph, match="before they are computed"):
        run_passes(graph, (lambda g: g.with_nodes(reversed(list(g))),))


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_give_the_same_results_with_the_passes_on_and_off(seed):
    makers = [any_conv, transposed, residual, pool, arithmetic, arithmetic, rearrange, rearrange]
    spec = random_spec(seed, steps=4, makers=makers) | {"dtype": "float32"}
    for table in spec["layers"]:
        table |= {"algorithm": "direct"} if table["op"] in ("conv", "conv_transpose", "linear") else {}
    graph = build_spec(spec).graph
    weights, inputs = seeded_checkpoint(graph.stored_weights, graph.dtype), seeded_inputs(graph)
    for passes in (None, REQUIRED):
        result = lowered(spec, passes=passes)
        binary, packed = compile_cuda(result.device_code, "sm_80"), pack_weights(result.program, weights)
        outputs = Executor(result.program, binary, packed, EmulatedDevice()).run_host(inputs)
        for name, actual in outputs.items():
            verdict = oracle.compare(actual, oracle.expect(graph, name, inputs, weights, True))
            assert verdict.ok, str(verdict)
