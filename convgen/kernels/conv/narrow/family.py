"""What the narrow family takes, and its three kernels."""

from collections.abc import Sequence

from convgen.ir.conv import Conv
from convgen.ir.shapes import extent
from convgen.kernels.conv.narrow.offers import can_keep_weights, can_stream_weights, patchings
from convgen.kernels.conv.narrow.patching import MOST_KEPT_CHANNELS, Patched, Patching
from convgen.kernels.conv.narrow.work import PREPARERS, work_of
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, OtherKind, Parameter, Plan
from convgen.kernels.core.statistics import STATISTICS, cannot_summarise, producer_of
from convgen.kernels.core.stream_k import SharedGrid
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor_maps import matrix_map, patch_map, tall_map, unmappable
from convgen.kernels.core.tile_grid import PersistentGrid, several
from convgen.kernels.gemm.wgmma.family import THREADS

MOST_TAPS = 49  # the main loop is unrolled
MOST_PROLOGUE_OPERANDS = 6


class Narrow(Family[Conv, Patching]):
    name = "narrow"
    ops = (Conv,)
    takes_large = True
    fuses = "(elementwise )?conv( conv)?" + STATISTICS
    purpose = "each input patch is loaded once, and serves every tap"

    def declines(self, task: Task[Conv]) -> str | None:
        if reason := _objection(task) or _prologue_objection(task) or cannot_summarise(task):
            return reason
        if reason := _chain_objection(producer_of(task)):
            return reason
        if not (can_keep_weights(task) or can_stream_weights(task)):
            return OtherKind(
                f"it takes up to {MOST_KEPT_CHANNELS} channels, and more on sm_90 with several taps"
            )
        if task.input.alignment < task.dtype.lanes:
            return "the input does not have channels-last pixels that start on 16 bytes"
        if task.target.features.wgmma and (reason := unmappable(task.input)):
            return f"the input {reason}"
        return None if any(patchings(task)) else "the weights and a patch of input do not fit on chip"

    def schedules(self, task: Task[Conv]) -> Sequence[Patching]:
        return list(patchings(task))

    def work(self, task: Task[Conv], schedule: Patching) -> Sequence[Work]:
        patched = Patched(task, schedule)
        return [work_of(patched), *([patched.statistics.work] if patched.statistics else [])]

    def plan(self, task: Task[Conv], schedule: Patching) -> Sequence[Plan]:
        patched, hopper = Patched(task, schedule), task.target.features.wgmma
        first, statistics = patched.first, patched.statistics
        # A box is wider than a patch's channels. Past the tensor's, TMA fills it with zeros.
        mapping = tall_map if schedule.tall else patch_map
        source = mapping(task.input, task.samples, first.box, first.pitch) if hopper else task.input
        reads: dict[str, Parameter] = {"input": source, **(task.prologue.operands if task.prologue else {})}
        for product in patched.products:
            weights = matrix_map(product.weights(), product.columns) if hopper else product.weights()
            reads |= {f"{product.task.prefix}weights": weights, **product.task.operands}
        writes: dict[str, Parameter] = {
            **producer_of(task).writes,
            **(statistics.writes if statistics else {}),
        }
        # Tiles of the same pixels run together, and share their input in L2.
        axes = {**several(channel_tile=first.column_tiles), **patched.tile_axes(extent(task.samples))}
        grid = PersistentGrid(patched.blocks_per_sm, **axes)
        if schedule.splits > 1:
            grid = SharedGrid(patched.sharing.splits, **axes)
            writes |= patched.sharing.scratch
        kernel = "streamed" if patched.streams else "wgmma" if hopper else "mma"
        return [
            Plan(
                f"conv/narrow/narrow_{kernel}",
                task,
                reads,
                writes,
                grid,
                threads=THREADS if hopper else 128,
                shared_bytes=patched.shared_bytes,
                blocks_per_sm=patched.blocks_per_sm,
                values={"patched": patched, "patching": schedule, "preparers": PREPARERS if hopper else 128},
            ),
            *([statistics.plan] if statistics else []),
        ]


def _objection(layer: Task[Conv]) -> str | None:
    op, features = layer.op, layer.target.features
    if op.groups > 1:
        return OtherKind("it takes one group")
    if max(op.window.stride) > 1 or op.window.rank > 3:
        return OtherKind("it takes layers of stride 1")
    if layer.dtype.bytes != 2:
        return "it takes float16 and bfloat16"
    if not (features.cp_async and features.mma_k16):
        return "it needs sm_80 or later"
    if op.padding_mode != "zeros":
        return "it pads only with zeros"
    return f"it takes up to {MOST_TAPS} taps" if op.window.taps > MOST_TAPS else None


def _prologue_objection(task: Task[Conv]) -> str | None:
    if not task.prologue:
        return None
    if task.input.dtype is not task.dtype or task.op.in_channels % task.dtype.lanes:
        return "a prologue rewrites a patch in place, so it keeps the type, and channels come in 8s"
    if len(task.prologue.loads) > MOST_PROLOGUE_OPERANDS:
        return f"a prologue has up to {MOST_PROLOGUE_OPERANDS} operands"
    return None


def _chain_objection(task: Task[Conv]) -> str | None:
    if not task.later:
        return None
    second = task.later[0]
    if len(task.later) > 1 or not isinstance(second.op, Conv):
        return OtherKind("it pools only whole samples")
    if task.stored or not task.is_chain or second.input.shape != task.output.shape:
        return OtherKind("it takes two layers, with no other reader between them")
    if not task.dtype == task.output.dtype == second.dtype or task.op.out_channels % 2:
        return "two layers must have one type, and an even number of channels between them"
    return _objection(second)
