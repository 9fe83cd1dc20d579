"""What to try on each distinct kernel: how many samples, of what kinds, and on how many SMs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from convgen.check.known import ancestry
from convgen.check.values import EVERY_KIND, FEW_KINDS, Mixture
from convgen.ir.conv import Conv, ConvTranspose
from convgen.ir.graph import Graph, Node
from convgen.ir.resampling import Upsample
from convgen.ir.shapes import ceil_div
from convgen.ir.size import Size
from convgen.program.records import Divisor, Group, Program

# A large sum of products gets every scale in one sample, and an ordinary one.
FEWEST_FOR_PRODUCTS = 2
# No more samples than the fewest are drawn past these.
MOST_MULTIPLY_ADDS, MOST_ELEMENTS = 2**25, 2**20
# A small layer gets more, until it has this many results.
ENOUGH_RESULTS, MOST_SAMPLES = 2**12, 64
# A batch past this is split into rounds, to save memory.
ROUND_ELEMENTS, FEWEST_IN_A_ROUND = 2**25, 2
# Tiles for each block of a persistent kernel: enough for its rings and their phases to wrap.
LAPS = 9
MOST_RIMS = 6


@dataclass(frozen=True)
class Diet:
    """What a probe is fed. Probes with the same one share their inputs."""

    mixture: Mixture
    batch: int  # of each launch
    rounds: int


@dataclass(frozen=True)
class Probe:
    group: Group
    sources: tuple[Node, ...]  # the inputs and the other groups' results that it is computed from
    holders: tuple[Group, ...]  # the earlier groups whose results it reads, in place or as a copy
    diet: Diet
    spreads_nans: bool  # within a sample

    def sm_count(self, present: int) -> int:
        """So few that the blocks of a persistent kernel take tile after tile, as they do at a large batch."""
        batch = self.diet.batch
        launches = [launch for launch in self.group.launches if launch.is_persistent]
        enough = [each.tiles(batch) // (each.grid(batch=batch, sm_count=1) * LAPS) for each in launches]
        return max(min([present, *enough]), 1)


def probes_of(graph: Graph, program: Program) -> Iterator[Probe]:
    """Groups that launch the same kernels in the same way have one probe between them."""
    stored = {node.name for node in graph.inputs}
    holders: dict[str, list[Group]] = {}
    seen = set()
    for group in program.groups:
        if (signature := _signature(group)) not in seen:
            seen.add(signature)
            nodes = ancestry(graph, [each.holds for each in group.results], stored)
            earlier = (holder for node in nodes for holder in holders.get(node.name, ()))
            buffers = group.buffers
            yield Probe(
                group,
                tuple(node for node in nodes if node.name in stored),
                tuple(holder for holder in earlier if holder.result.start.buffer in buffers),
                _diet(graph, program, group, nodes),
                program.spreads_nans and _multiplies_by_zeros(group, graph),
            )
        for each in group.results:
            holders.setdefault(each.holds, []).append(each)
            if each.layers and not each.gives_moments:
                stored.add(each.holds)


def _multiplies_by_zeros(group: Group, graph: Graph) -> bool:
    ops = [graph[name].op for name in group.layers]
    if any(isinstance(op, Upsample) and op.mode == "linear" for op in ops):
        return True
    transposed = any(isinstance(op, ConvTranspose | Upsample) for op in ops)
    return group.family in ("banded", "grouped", "stem", *("implicit_gemm", "im2col") * transposed)


def _rims(layers: list[Node]) -> tuple[int, ...]:
    """How far from an edge the cell may lie that follows a window which overhangs it."""
    windows = [node.op.window for node in layers if isinstance(node.op, Conv | ConvTranspose)]
    reach = max((size for window in windows for size in window.reach), default=0)
    return tuple(range(reach - 1, 0, -1))[:MOST_RIMS]


def _signature(group: Group) -> object:
    return tuple(
        (launch.kernel, launch.grid, *(each for each in launch.arguments if isinstance(each, Size | Divisor)))
        for launch in group.launches
    )


def _diet(graph: Graph, program: Program, group: Group, nodes: list[Node]) -> Diet:
    layers = [graph[name] for name in (*group.layers, *[group.holds] * group.gives_moments)]
    mixture = Mixture.suiting(graph, layers)
    if _multiplies_by_zeros(group, graph):
        mixture = replace(mixture, rims=_rims(layers))
    elements = max(
        *(prod(node.shape[1:]) for node in nodes),
        *(program.buffers[name].size(batch=1) // graph[group.holds].dtype.bytes for name in group.buffers),
    )
    multiply_adds = sum(
        graph.multiply_adds(node) // graph[node.inputs[0] if node.op.sums_batch else node.name].shape[0]
        for node in layers
    )
    affordable = min(MOST_MULTIPLY_ADDS // max(multiply_adds, 1), MOST_ELEMENTS // elements)
    desired = min(
        max(EVERY_KIND + len(mixture.rims), ENOUGH_RESULTS // prod(graph[group.holds].shape[1:])),
        MOST_SAMPLES,
    )
    if mixture.score_threshold is not None:  # only a rare pair of boxes lies near a threshold
        desired = MOST_SAMPLES
    samples = max(min(desired, affordable), FEWEST_FOR_PRODUCTS if multiply_adds else FEW_KINDS)
    if program.fixed_batch:
        return Diet(mixture, 1, ceil_div(min(samples, EVERY_KIND), min(node.shape[0] for node in nodes)))

    tilings = [(count, int(tile)) for launch in group.launches for count, tile in launch.grid.tilings]
    # Where a tile holds several samples, as a linear layer's does, the batch must reach into a second.
    wanted = max([samples, *(tile // count(batch=1) + 1 for count, tile in tilings)])
    wanted = max(range(wanted, wanted + 4), key=lambda batch: _partial_tiles(tilings, batch))
    batch = min(wanted, max(ROUND_ELEMENTS // elements, FEWEST_IN_A_ROUND), program.max_batch)
    return Diet(mixture, batch, ceil_div(samples, batch))


def _partial_tiles(tilings: list[tuple[Size, int]], batch: int) -> int:
    return sum(count(batch=batch) % tile > 0 for count, tile in tilings)
