"""The inputs and weights that a check draws."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from math import ceil, isfinite, log2, prod

import numpy as np

from convgen.check.thresholds import thresholds
from convgen.checkpoint import Checkpoint, seeded_checkpoint
from convgen.ir.conv import BatchNorm
from convgen.ir.detection import BOX_FIELDS, Nms
from convgen.ir.dtypes import Array, DType
from convgen.ir.expr import Number, Operand
from convgen.ir.graph import Graph, Node
from convgen.ir.reductions import GroupNorm, LayerNorm
from convgen.ir.shapes import Shape, ceil_div, round_up
from convgen.ir.weight import Weight
from convgen.oracle.rounding import largest

# Scales are powers of two. These are the usual exponents, and the farthest that a layer's numbers move them.
_USUAL = (-10, 14)
_FARTHEST, _FARTHEST_IN_FLOAT16 = (-40, 40), (-20, 14)
_HOLES, _MOST_HOLES, _FEWEST_TERMS = [np.nan, np.inf, -np.inf], 64, 16
_PATCHES = 8  # along one axis, at most

# How many samples hold one of every kind, and of the kinds that matter most.
EVERY_KIND, FEW_KINDS = 12, 5

# Turns a sample of normal noise into one of its kind.
Kind = Callable[[np.random.Generator, Array], Array]


def seeded_inputs(graph: Graph, batch: int | None = None, seed: int = 0) -> dict[str, Array]:
    random = np.random.default_rng(seed)

    def seeded(dtype: DType, shape: Shape) -> Array:
        if dtype.is_integer:  # as large as pixels or classes, so that what follows does not overflow
            return random.integers(
                max(dtype.limits[0], -256), min(dtype.limits[1], 255) + 1, shape, dtype.numpy
            )
        return random.standard_normal(shape, np.float32)

    return {node.name: seeded(node.dtype, (batch or node.shape[0], *node.shape[1:])) for node in graph.inputs}


def probing_checkpoint(graph: Graph) -> Checkpoint:
    """Seeded scales and slopes are all positive and near 1. These have either sign, and some are large."""
    checkpoint, random = (
        seeded_checkpoint(graph.stored_weights, graph.dtype, seed=1),
        np.random.default_rng(0),
    )
    gains: dict[Weight, tuple[int, ...]] = {}
    for node in graph:
        if isinstance(node.op, BatchNorm):
            gains[node.op.weight] = (1, -1)  # no larger, as it may be folded into 16-bit weights
        for operand in node.epilogue.leaves(Operand):
            if isinstance(operand.source, Weight):
                gains[operand.source] = (1, -1, 4, -4)
    for key, choices in {
        s.key: choices for weight, choices in gains.items() for s in weight.sources() if not s.holds
    }.items():
        checkpoint[key] = checkpoint[key] * random.choice(
            np.array(choices, np.float32), checkpoint[key].shape
        )
    return checkpoint


@dataclass(frozen=True)
class Mixture:
    """The kinds of sample that take some fused layers through every branch of their arithmetic."""

    lowest: int  # exponent of a scale
    highest: int
    convolves: bool
    terms: int  # about how many cells one output reads
    thresholds: tuple[float, ...]
    score_threshold: float | None  # if the samples are boxes
    rims: tuple[int, ...] = ()  # distances from the edges, each for a sample with NaNs there

    @classmethod
    def suiting(cls, graph: Graph, layers: list[Node]) -> "Mixture":
        # A limit of 1e6 is reached only from that far up, and a factor of 1e6 needs inputs that far down.
        octaves = sum(abs(log2(abs(x))) for node in layers for x in _numbers(node) if x and isfinite(x))
        further = round_up(ceil(octaves), 8)
        types = {graph[name].dtype for node in layers for name in (node.name, *node.reads)}
        floor, ceiling = _FARTHEST_IN_FLOAT16 if DType.FLOAT16 in types else _FARTHEST
        terms = prod(graph.multiply_adds(node) // prod(node.shape) or 1 for node in layers)
        return cls(
            max(_USUAL[0] - further, floor),
            min(_USUAL[1] + further, ceiling),
            any(node.op.mixes_channels for node in layers),
            max(terms, _FEWEST_TERMS),
            thresholds(layers),
            next((node.op.score_threshold for node in layers if isinstance(node.op, Nms)), None),
        )

    def kinds(self, count: int) -> list[Kind]:
        """The last is always ordinary, since it meets the partial tile, and so shows the smallest errors."""
        if count < FEW_KINDS:
            return [self._all_in_one, *[self._plain] * (count - 1)]
        nans, *infinities = (partial(self._holed, [hole], _MOST_HOLES) for hole in _HOLES)
        kinds: list[Kind] = [self._patchy, self._tied, nans, partial(_scaled, self.lowest)]
        kinds += [partial(_negative, self.highest), _far_from_zero, *infinities]
        kinds += [] if self.convolves else [_masked]
        ladder = np.linspace(self.lowest, self.highest, max(count // 4, 2) + 1)[1:]
        kinds += [partial(_scaled, exponent) for exponent in ladder]
        kinds += [partial(_rimmed, distance) for distance in self.rims]
        return kinds[: count - 1] + [self._plain] * max(count - len(kinds), 1)

    def _all_in_one(self, random: np.random.Generator, x: Array) -> Array:
        return self._holed(_HOLES, len(_HOLES), random, self._patchy(random, x))

    def _plain(self, random: np.random.Generator, x: Array) -> Array:
        if self.score_threshold is None or x.size % BOX_FIELDS:
            return x
        return _boxes(random, x.size // BOX_FIELDS, self.score_threshold).reshape(x.shape)

    def _tied(self, random: np.random.Generator, x: Array) -> Array:
        """Cells that equal each other, or what they are compared with."""
        tied = np.round(np.clip(x, -2, 1))
        if not self.thresholds:
            return tied
        return np.where(random.random(x.shape) < 0.25, tied, random.choice(self.thresholds, x.shape))

    def _patchy(self, random: np.random.Generator, x: Array) -> Array:
        """Every scale in one sample. A sum sees mostly its largest terms, so neighbours share one."""
        cuts = [min(ceil_div(size, 4), _PATCHES) for size in x.shape]
        if self.convolves and cuts:
            cuts[0] = 1
        exponents = random.permutation(np.linspace(self.highest, self.lowest, prod(cuts))).reshape(cuts)
        patch = np.ix_(*(np.arange(size) * count // size for size, count in zip(x.shape, cuts, strict=True)))
        return np.asarray((x + random.choice([0, 0, -2, 2], cuts)[patch]) * np.exp2(exponents)[patch])

    def _holed(self, holes: list[float], most: int, random: np.random.Generator, x: Array) -> Array:
        """So few that most outputs read none. Many lie near an edge, where a kernel has its guards."""
        count, holed = min(1 + x.size // (2 * self.terms), most), np.array(x)
        cells = tuple(
            np.where(random.random(count) < 0.5, random.integers(size, size=count), near % size)
            for size, near in zip(x.shape, random.integers(-4, 4, (x.ndim, count)), strict=True)
        )
        holed[cells or ...] = np.resize(holes, count) if cells else holes[0]
        return holed


def draw(
    random: np.random.Generator, kinds: Iterable[Kind], shape: Shape, dtype: DType, lengths: Shape = ()
) -> Array:
    """A sample of each kind, with no number too large for the type. Integers may index axes of `lengths`."""
    if dtype.is_integer:
        return np.stack([_integers(random, shape, dtype, lengths) for _ in kinds])
    most = largest(dtype)
    noise = np.float64 if dtype is DType.FLOAT64 else np.float32
    samples = np.stack([kind(random, random.standard_normal(shape, noise)) for kind in kinds])
    return np.where(np.isfinite(samples), np.clip(samples, -most, most), samples)


def _integers(random: np.random.Generator, shape: Shape, dtype: DType, lengths: Shape) -> Array:
    """Of every magnitude, with all their low bits, and some at each end of the range and of an axis."""
    least, most = dtype.limits
    anywhere = random.integers(least, most, shape, endpoint=True)
    shrunk = anywhere >> random.integers(most.bit_length(), size=shape)
    kind = random.integers(16, size=shape)
    ends = random.choice([0, *(end for n in lengths for end in (-n - 1, -n, n - 1, n))], shape)
    choices: dict[int, Array | int] = {0: least, 1: most, 5: anywhere, 8: ends}
    return dtype.store(np.select([kind <= last for last in choices], list(choices.values()), shrunk))


def _numbers(node: Node) -> Iterable[float]:
    if isinstance(node.op, LayerNorm | GroupNorm):
        yield node.op.eps**0.5
    for call in node.epilogue.calls:
        yield from (each.value for each in call.arguments if isinstance(each, Number))


def _scaled(exponent: float, random: np.random.Generator, x: Array) -> Array:
    return np.asarray(x * 2.0**exponent)


def _negative(exponent: float, random: np.random.Generator, x: Array) -> Array:
    return np.asarray(-(1 + np.abs(x)) * 2.0**exponent)


def _rimmed(distance: int, random: np.random.Generator, x: Array) -> Array:
    """A pixel of NaNs near each edge. Just beside a window that overhangs, it has that one mended."""
    holed = np.array(x)
    for axis, size in enumerate(x.shape[1:]):
        for cell in (distance % size, ~distance % size):
            pixel = random.integers(x.shape[1:])
            pixel[axis] = cell
            holed[:, *pixel] = np.nan
    return holed


def _masked(random: np.random.Generator, x: Array) -> Array:
    """Only a window with nothing larger shows that a maximum starts above minus infinity."""
    return np.full_like(x, -np.inf)


def _far_from_zero(random: np.random.Generator, x: Array) -> Array:
    return x + 100


def _boxes(random: np.random.Generator, count: int, score_threshold: float) -> Array:
    """They overlap by every amount, few share a class, and any share of them pass the threshold."""
    corners = (0, 0, 1, 1) + random.uniform(-0.5, 0.5, (count, 4)) * random.random((count, 1))
    scores = score_threshold + np.round(random.random(count) - min(random.uniform(0, 1.3), 0.95), 2)
    classes = random.integers(random.integers(1, count // 4 + 2), size=count)
    return np.column_stack([corners, scores, classes])
