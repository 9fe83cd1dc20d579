"""Non-maximum suppression, and the outputs that follow from it."""

from collections.abc import Mapping
from math import prod

from convgen.errors import SpecError
from convgen.frontends.importing import indexing, norms, rearranging
from convgen.frontends.importing.elementwise import formula, function
from convgen.frontends.importing.extents import resized
from convgen.frontends.importing.padded import Padded
from convgen.frontends.importing.symbols import NeedsFixedBatch
from convgen.frontends.importing.values import Tensor, Value
from convgen.frontends.importing.writer import SpecWriter, Table
from convgen.ir.dtypes import DType
from convgen.ir.shapes import smaller


def suppress(
    writer: SpecWriter, corners: Value, scores: Value, most: int | None, iou: float, least_score: float | None
) -> Tensor:
    """Rows of sample, class and box, as in ONNX, and padded to as many as there could be."""
    if not writer.may_pad:
        raise SpecError("the length of its result depends on the data")
    if writer.batch:
        raise NeedsFixedBatch
    samples, classes, boxes = scores.shape
    kept = boxes if most is None else smaller(most, boxes)
    keys: Table = {"max_boxes": kept, "iou_threshold": iou, "score_threshold": least_score}
    with writer.giving(DType.INT64):
        found: Value = writer.layer("nms_indices", writer.held(corners), writer.held(scores), **keys)
        found = found.reshape((-1,))
        is_kept, rows = function(writer, ">=", found, 0), prod(found.shape)
        count = norms.reduced(writer, "sum", is_kept, [0], keepdim=True)
        slots: Value = writer.cast(writer.counting(0, rows))
        if samples * classes != 1:  # each class has its own padding, which must move to the end
            sums, nowhere = norms.along(writer, "cumsum", is_kept, 0), 2**31
            places = formula(
                writer, "where({kept}, {sums} - 1, {nowhere})", kept=is_kept, sums=sums, nowhere=nowhere
            )
            slots = indexing.scatter(writer, slots, {0: places}, slots, "replace")
            found = indexing.gather(writer, found, {0: slots})
        lines = function(writer, "//", slots, writer.number(kept))
        columns = (*(function(writer, part, lines, writer.number(classes)) for part in ("//", "%")), found)
        table = rearranging.concat(writer, [column.reshape((1, -1, 1)) for column in columns], 2)
    return _padded(writer, table, count).reshape((-1, 3))


def with_counts(writer: SpecWriter, outputs: Mapping[str, Value]) -> dict[str, Value]:
    """Padding becomes -1 in signed integers and else 0, and each count becomes an output."""
    results, counts = dict(outputs), dict[str, Value]()
    padded = {
        name: value for name, value in outputs.items() if isinstance(value, Tensor) and writer.pads(value)
    }
    lengths: dict[tuple[str, int], Value] = {}
    for name, value in padded.items():
        own, whole = writer.padded[value.layer], writer.result_of(value.layer)
        rows, dtype = whole.shape[own.axis], writer.type_of(value)
        writer.place = f"{name}_rows"
        with writer.giving(DType.INT64):
            if (own.count, rows) not in lengths:
                count = function(writer, "minimum", writer.result_of(own.count), writer.number(rows))
                counts[name] = lengths[own.count, rows] = count.reshape((1,))
        numbers = writer.counting(0, rows).reshape(resized((1,) * whole.ndim, own.axis, rows))
        filling = -1 if dtype.numpy.kind == "i" else 0
        with writer.giving(dtype):
            operands = {"row": numbers, "count": lengths[own.count, rows], "x": whole}
            results[name] = formula(
                writer, f"where({{row}} < {{count}}, {{x}}, {filling})", **operands
            ).reshape(value.shape)
    names = ["count"] if len(counts) == 1 else [f"{name}_count" for name in counts]
    return results | dict(zip(map(writer.free_name, names), counts.values(), strict=True))


def _padded(writer: SpecWriter, rows: Value, count: Value) -> Tensor:
    layer = writer.held(rows)
    writer.padded[layer] = Padded(1, writer.held(count))
    return writer.result_of(layer)
