"""A norm's moments, which are no node of the spec's graph. They are right if they give the norm."""

from dataclasses import replace

import numpy as np

from convgen import oracle
from convgen.check.known import Known
from convgen.ir.dtypes import Array
from convgen.ir.reductions import GroupNorm, Moments
from convgen.program.records import Group


def as_a_layer(known: Known, group: Group, actual: Array) -> tuple[Known, Array]:
    """A group's result as the value of the node that it `holds`, with the knowledge to judge that by."""
    if not group.gives_moments:
        return known, actual
    norm = replace(known.graph[group.holds], epilogue=_moments(known, group).affine)
    bare = known.branch(replace(known.graph, nodes={**known.graph.nodes, norm.name: norm}))
    scale, shift = np.split(actual.astype(np.float64), 2, axis=1)
    with np.errstate(all="ignore"):
        return bare, norm.dtype.store(_input(known, group) * scale + shift)


def right_result(known: Known, group: Group) -> Array:
    """What to put in its place, for a later group that is run alone."""
    if not group.gives_moments:
        return known.expect(group.holds).value
    return oracle.scales_and_shifts(_moments(known, group), _input(known, group), known.checkpoint)


def _moments(known: Known, group: Group) -> Moments:
    norm = known.graph[group.holds]
    assert isinstance(norm.op, GroupNorm)
    return norm.op.moments(norm.epilogue)


def _input(known: Known, group: Group) -> Array:
    return known.expect(known.graph[group.holds].inputs[0]).value
