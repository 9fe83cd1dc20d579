"""From a grid of predictions to boxes, and from those to the few that matter."""

from collections.abc import Sequence

from convgen.base import limits
from convgen.ir.detection import Nms, NmsIndices, YoloDecode
from convgen.ir.open_extents import typical
from convgen.ir.shapes import ceil_div, most
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import FixedFamily, Plan, Schedule
from convgen.kernels.core.sizes import power_of_two_above
from convgen.kernels.core.task import Task
from convgen.kernels.core.traffic import bytes_of
from convgen.kernels.core.work import streaming

DECODE_THREADS = 128
# A thread keeps one bit for each of its boxes in 64, so the largest block holds limits.BOXES.
NMS_THREADS = range(32, 1025)
BOXES_PER_THREAD = 4


class Decoding(FixedFamily[YoloDecode]):
    name = "yolo_decode"
    ops = (YoloDecode,)
    purpose = "a thread decodes each cell of the grid"

    def plan(self, task: Task[YoloDecode], schedule: Schedule) -> Sequence[Plan]:
        return [
            Plan(
                "ops/yolo_decode",
                task,
                reads={"input": task.input},
                writes={"output": task.output},
                grid=(task.samples * task.input.pixels).tiles(DECODE_THREADS),
                threads=DECODE_THREADS,
            )
        ]


class Suppression(FixedFamily[Nms | NmsIndices]):
    name = "nms"
    ops = (Nms, NmsIndices)
    purpose = "a block picks each sample's boxes in turn, with no sort and no trip to the host"

    def plan(self, task: Task[Nms | NmsIndices], schedule: Schedule) -> Sequence[Plan]:
        boxes, classes = task.input.shape[1], task.output.shape[1] if isinstance(task.op, NmsIndices) else 1
        needed = ceil_div(int(min(most(boxes), limits.BOXES)), 64)
        wanted = power_of_two_above(max(ceil_div(typical(boxes), BOXES_PER_THREAD), needed))
        return [
            Plan(
                "ops/nms",
                task,
                reads=task.reads,
                writes={"output": task.output},
                grid=task.samples * classes,
                threads=min(max(wanted, NMS_THREADS[0]), NMS_THREADS[-1]),
            )
        ]

    def work(self, task: Task[Nms | NmsIndices], schedule: Schedule) -> Sequence[Work]:
        """Each box that is picked must be read before the next can be. Each class reads the corners anew."""
        (plan,) = self.plan(task, schedule)
        again = (plan.blocks(batch=task.batch) // task.batch - 1) * bytes_of(task.input)
        rereads = 1 + again / sum(map(bytes_of, task.inputs))
        return [streaming(plan, rereads, round_trips=1 + task.op.max_boxes)]
