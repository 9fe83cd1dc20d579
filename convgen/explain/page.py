"""An explanation as one self-contained HTML page. Python places the marks, and the template draws them."""

from dataclasses import dataclass
from math import ceil, floor, log10

from convgen.compiler.lowering.lower import Compilation
from convgen.emit.render import render
from convgen.emit.text import kernel_texts
from convgen.explain.report import Explanation, short
from convgen.kernels.core import cost, traffic
from convgen.program.target import target_named


@dataclass(frozen=True)
class LogAxis:
    """Whole decades, laid between two pixel positions."""

    low: int
    high: int
    start: float
    end: float

    @classmethod
    def covering(cls, values: list[float], start: float, end: float) -> "LogAxis":
        return cls(floor(log10(min(values) / 1.5)), ceil(log10(max(values) * 1.5)), start, end)

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1)]

    def __call__(self, value: float) -> float:
        return round(
            self.start + (log10(value) - self.low) / (self.high - self.low) * (self.end - self.start), 1
        )


def page(explanation: Explanation, compilation: Compilation) -> str:
    return render(
        "explain/page.html.j2",
        net=explanation,
        edges=_edges(explanation),
        roofline=_roofline(explanation, compilation),
        sources=kernel_texts(compilation.source),
        target=target_named(explanation.arch),
        short=short,
    )


def _edges(explanation: Explanation) -> list[tuple[int, int, int]]:
    """From row, to row, and a lane. Lane 0 joins neighbours; longer edges swing out so that none overlap."""
    row_of = {layer.name: row for row, layer in enumerate(explanation.layers)}
    spans = {(row_of[source], row_of[layer.name]) for layer in explanation.layers for source in layer.reads}
    lanes: list[set[int]] = []
    edges = []
    for first, last in sorted(spans, key=lambda span: (span[1] - span[0], span)):
        rows = set(range(first, last))
        lane = next(
            (n for n, taken in enumerate(lanes) if not taken & rows and (n > 0) == (len(rows) > 1)), None
        )
        if lane is None:
            lanes += [set() for _ in range(2 if not lanes and len(rows) > 1 else 1)]
            lane = len(lanes) - 1
        lanes[lane] |= rows
        edges.append((first, last, lane))
    return edges


def _roofline(explanation: Explanation, compilation: Compilation) -> dict[str, object] | None:
    """Each group at the most that its FLOP per byte allows on the target's typical card."""
    tasks = map(compilation.task_of, compilation.program.groups)
    products = {index: task.typical for index, task in enumerate(tasks) if task and task.multiply_adds}
    if not products:
        return None
    peak = max(map(cost.peak_tflops, products.values()))
    bandwidth = target_named(explanation.arch).memory_gb_per_s / 1000
    intensities = {
        index: 2 * task.multiply_adds / traffic.least_bytes(task) for index, task in products.items()
    }
    x = LogAxis.covering([*intensities.values(), peak / bandwidth], 70, 700)
    y = LogAxis.covering([x.ticks[0] * bandwidth, peak], 300, 15)

    def on_roof(intensity: float) -> tuple[float, float]:
        return x(intensity), y(min(intensity * bandwidth, peak))

    return {
        "x": x,
        "y": y,
        "peak": peak,
        "roof": [on_roof(corner) for corner in (x.ticks[0], peak / bandwidth, x.ticks[-1])],
        "points": [(index, intensity, *on_roof(intensity)) for index, intensity in intensities.items()],
    }
