"""No copy remains where a view, a shared buffer or reordered weights would do."""

from collections import defaultdict
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

import convgen
from benchmarks import random_views
from benchmarks.random_specs import random_spec
from convgen import oracle
from convgen.check import seeded_inputs
from convgen.checkpoint import seeded_checkpoint
from convgen.compiler.lowering.aliases import with_aliases
from convgen.compiler.lowering.placement import place
from convgen.compiler.passes.pipeline import ALL_PASSES, run_passes
from convgen.frontends.spec.build import build_spec
from convgen.ir.named_sizes import NO_NAMES
from convgen.ir.open_extents import typical
from convgen.ir.shapes import strides_of
from convgen.ir.views import Concat, Reshape, View
from tests.support import conv, layer, lowered, spec_of, verify

X = [2, 8, 3, 4]


def product(name, source, channels=8, **keys):
    """`direct` compiles fastest, and the passes treat every family alike."""
    return conv(channels, 1, name=name, **{"algorithm": "direct", "from": source, **keys})


def concat(name, *parts, **keys):
    return layer("concat", *parts, name=name, **keys)


def copies(compilation):
    return [group.holds for group in compilation.program.groups if not group.layers]


def shuffle(source, channels=8):
    return [
        layer("reshape", source, shape=[2, -1, *X[2:]]),
        layer("transpose", dim0=1, dim1=2),
        layer("reshape", shape=[channels, *X[2:]], name="shuffled"),
    ]


def dense_block(first, direction=1, **keys):
    layers, values, source = [], [first], first
    for name in "abc":
        values.append(name)
        layers += [product(name, source, **keys), concat(source := f"to_{name}", *values[::direction])]
    return layers


@pytest.mark.parametrize("direction", [1, -1])
def test_growing_concats_share_one_buffer_into_which_the_input_is_copied_once(direction):
    result = verify(spec_of(X, *dense_block("input", direction))).lowered
    assert copies(result) == ["input"]
    assert result.program.workspace_bytes(2) == 0


def test_hopper_reads_a_prefix_of_the_buffer_that_it_writes():
    layers = [layer("tanh", name="x"), *dense_block("x", channels=128, algorithm="wgmma")]
    result = verify(spec_of([1, 64, 3, 4], *layers), "sm_90")
    assert result.families == ["elementwise", "wgmma", "wgmma", "wgmma"]


def test_slices_are_joined_where_they_lie():
    halves = [
        product("y", "input", 16),
        layer("split", split_size_or_sections=8, name="h"),
        product("m", "h.1"),
    ]
    for parts in (["h.0", "h.1", "m"], ["h.1", "m"], ["m", "h.0"]):
        assert not copies(verify(spec_of(X, *halves, concat("j", *parts), product("z", "j"))).lowered)


def test_overlapping_concats_share_a_value_unless_their_neighbours_would_collide():
    values = [product(name, "input") for name in "abc"]
    for second, copied in [("bc", []), ("ca", []), ("ac", ["a"])]:
        joins = [concat("p", "a", "b"), concat("q", *second), layer("add", "p", "q")]
        net = convgen.compile(spec := spec_of(X, *values, *joins), device="emulator")
        assert copies(lowered(spec)) == copied and net.check().ok


def test_a_long_chain_of_overlaps_does_not_keep_all_that_it_held():
    layers = [product("0", "input"), product("1", "0")]
    for n in range(2, 40):
        layers += [concat(f"to{n}", str(n - 2), str(n - 1)), product(str(n), f"to{n}")]
    assert lowered(spec_of([1, 8, 16, 16], *layers)).program.workspace_bytes(1) <= 12 * 8 * 256 * 2


def test_an_output_has_no_neighbours():
    layers = [layer("tanh", name="x"), *dense_block("x")]
    assert copies(verify(spec_of(X, *layers, outputs=["to_a", "to_c"])).lowered) == ["x", "a"]


def test_a_convolution_is_moved_only_to_aligned_channels_in_a_padded_pitch():
    layers = [product("a", "input", 12), product("b", "input", 6), concat("j", "a", "b"), product("z", "j")]
    result = verify(spec_of(X, *layers)).lowered
    assert copies(result) == ["b"] and result.tasks[0].output.pitch == 24


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_a_shuffle_folds_into_its_producer_or_its_readers(op):
    before = [product("a", "input", op=op), layer("prelu", num_parameters=8, name="p"), *shuffle("p")]
    after = [*shuffle("input"), product("a", "shuffled", op=op)]
    for layers in (before, after):
        net = convgen.compile(spec_of(X, *layers), device="emulator")
        assert len(net.program.groups) == 1 and net.check().ok


def test_a_producer_with_another_reader_keeps_its_channels():
    layers = [product("a", "input"), *shuffle("a"), layer("add", "shuffled", "a")]
    assert copies(verify(spec_of(X, *layers)).lowered) == ["2"]


def test_a_shuffle_that_cannot_fold_picks_its_cells_from_the_parts_of_a_concat():
    halves = [layer("split", split_size_or_sections=4, name="h"), product("m", "h.1", 4)]
    net = convgen.compile(spec_of(X, *halves, concat("j", "h.0", "m"), *shuffle("j")), device="emulator")
    assert len(net.program.groups) == 2 and net.check().ok


def test_a_value_is_written_into_a_concat_through_a_reshape():
    layers = [
        layer("global_avg_pool"),
        layer("flatten", name="a"),
        layer("max_pool", "input", kernel_size=[3, 4]),
    ]
    layers += [layer("flatten", name="b"), concat("j", "a", "b")]
    assert not copies(verify(spec_of(X, *layers)).lowered)


def test_a_flip_of_some_channels_folds_into_its_reader():
    layers = [layer("slice", start=2, stop=7), layer("slice", step=-1, name="f"), product("a", "f")]
    (task,) = verify(spec_of(X, *layers)).lowered.tasks
    assert task.input.channel_stride == 1


def test_a_linear_layer_reads_a_flattened_picture_as_it_lies():
    layers = [product("a", "input", 6), layer("flatten"), layer("linear", out_features=5, algorithm="direct")]
    assert not copies(verify(spec_of(X, *layers)).lowered)


def test_a_picture_becomes_tokens_and_an_output_without_a_copy():
    tokens = [layer("flatten", axis=2), layer("transpose", dim0=1, dim1=2)]
    picture = [layer("transpose", dim0=1, dim1=2), layer("reshape", shape=[5, *X[2:]])]
    linear = layer("linear", out_features=5, algorithm="direct")
    assert not copies(verify(spec_of(X, product("a", "input", 6), *tokens, linear, *picture)).lowered)


def test_two_outputs_never_share_an_array():
    layers = [layer("tanh", name="a"), layer("flatten", axis=2, name="b")]
    assert copies(verify(spec_of(X, *layers, outputs=["b", "a"])).lowered) == ["b"]


def test_named_sizes_share_buffers_and_reshape_in_place():
    layers = [layer("tanh", name="x"), *dense_block("x"), layer("flatten", axis=2)]
    spec = spec_of([2, 8, "height", "width"], *layers, sizes={"height": 4, "width": 5})
    assert not copies(lowered(spec))


def test_a_reshape_is_a_view_just_when_numpy_makes_it_one():
    for source, shape in permutations([(2, 4, 3, 2), (2, 2, 2, 6), (2, 12, 1, 2), (2, 24), (2, 4, 6, 1)], 2):
        for inner in permutations(range(1, len(source))):
            view, order = Reshape(shape), (0, *inner)
            strides = strides_of(source, order)
            array = np.ndarray(source, np.uint8, np.arange(48, dtype=np.uint8), strides=strides)
            reshaped = array.reshape(shape)
            assert bool(view.order(source, order)) == np.shares_memory(array, reshaped)
            if lying := view.order(source, order):
                for ours in (view.strides(source, strides), strides_of(shape, lying)):
                    assert (np.ndarray(shape, np.uint8, array.base, strides=ours) == reshaped).all()


def assert_memory_holds_every_value(spec):
    """Writes each computed value where it is placed, and then reads all, the views and concats too."""
    graph = build_spec(spec).graph
    placed = with_aliases(run_passes(graph, ALL_PASSES))
    tensors, graph, placed = {n: typical(t) for n, t in place(placed).items()}, *map(fixed, (graph, placed))
    given = seeded_inputs(graph), seeded_checkpoint(graph.stored_weights, graph.dtype)
    values = oracle.evaluate(replace(placed, outputs={name: name for name in placed.nodes}), *given)
    for name, value in oracle.evaluate(graph, *given).items():
        np.testing.assert_allclose(values[placed.outputs[name]], value, rtol=1e-7, atol=1e-9)
    memory = defaultdict(dict)

    def cells(tensor):
        steps = np.tensordot(list(map(int, tensor.strides)), np.indices(tensor.shape), 1)
        return (int(tensor.offset) + steps).ravel().tolist()

    for node in placed:
        if not isinstance(node.op, View | Concat):
            tensor = tensors[node.name]
            memory[tensor.storage].update(zip(cells(tensor), values[node.name].ravel(), strict=True))
    for name, tensor in tensors.items():
        held = [memory[tensor.storage][cell] for cell in cells(tensor)]
        np.testing.assert_array_equal(held, values[name].ravel())


def fixed(graph):
    return replace(graph.with_nodes(map(typical, graph)), sizes=NO_NAMES)


@pytest.mark.parametrize("seed", range(12))
def test_random_rearrangements_keep_their_values(seed):
    spec = random_spec(seed, steps=2, makers=random_views.MAKERS)
    assert_memory_holds_every_value(spec | {"dtype": "float32"})


@pytest.mark.parametrize("axis", [1, 2])
def test_concats_grow_along_a_named_size(axis):
    layers = [layer("tanh", name="a"), layer("sigmoid", name="b"), layer("relu", name="c")]
    layers += [concat("p", *"ab", axis=axis), concat("q", *"abc", axis=axis), concat("r", *"bc", axis=axis)]
    layers += [layer("tanh", name, name=f"{name}2") for name in "pqr"]
    sizes = {"rows": 3, "columns": 5}
    spec = spec_of([2, "rows", "columns"], *layers, sizes=sizes, outputs=["p2", "q2", "r2"])
    assert_memory_holds_every_value(spec)
    assert not copies(lowered(spec))
