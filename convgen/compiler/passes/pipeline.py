"""The passes, in order."""

from collections.abc import Callable
from functools import partial

from convgen.compiler.passes.choose_layouts import choose_layouts
from convgen.compiler.passes.drop_dead_layers import drop_dead_layers
from convgen.compiler.passes.expand_batch_norm import expand_batch_norm
from convgen.compiler.passes.flip_transposed import flip_transposed
from convgen.compiler.passes.fold_batch_norm import fold_batch_norm
from convgen.compiler.passes.fold_flattening import fold_flattening
from convgen.compiler.passes.fold_permutations import fold_permutations
from convgen.compiler.passes.fold_scales import fold_scales
from convgen.compiler.passes.fuse_attention import fuse_attention
from convgen.compiler.passes.fuse_epilogues import fuse_epilogues, fuse_through_eight_bits
from convgen.compiler.passes.interleave import interleave
from convgen.compiler.passes.lead_with_whole import lead_with_whole
from convgen.compiler.passes.merge_upsample import merge_upsample
from convgen.compiler.passes.multiply_in_eight_bits import multiply_in_eight_bits
from convgen.compiler.passes.place_concats import place_concats
from convgen.compiler.passes.sink_linears import sink_linears
from convgen.compiler.passes.sink_shortcuts import sink_shortcuts
from convgen.compiler.passes.skip_exact_casts import skip_exact_casts
from convgen.compiler.passes.split_norms import split_norms
from convgen.compiler.passes.spread_dequantizing import spread_dequantizing
from convgen.ir.graph import Graph
from convgen.ir.verify import verify

Pass = Callable[[Graph], Graph]

# The least that makes a graph ready for lowering.
REQUIRED: tuple[Pass, ...] = (expand_batch_norm, choose_layouts, partial(place_concats, in_place=False))
ALL_PASSES: tuple[Pass, ...] = (
    multiply_in_eight_bits,
    drop_dead_layers,
    fold_batch_norm,
    expand_batch_norm,
    skip_exact_casts,
    spread_dequantizing,
    fuse_epilogues,
    fuse_through_eight_bits,
    fold_scales,
    fuse_attention,
    sink_linears,
    fold_permutations,
    interleave,
    merge_upsample,
    flip_transposed,
    sink_shortcuts,
    lead_with_whole,
    choose_layouts,
    fold_flattening,
    place_concats,
    split_norms,
)


def run_passes(graph: Graph, passes: tuple[Pass, ...]) -> Graph:
    for rewrite in passes:
        graph = rewrite(graph)
        verify(graph)
    return graph
