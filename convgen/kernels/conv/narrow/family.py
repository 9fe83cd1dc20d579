"""What the narrow family takes, and its two kernels."""

from collections.abc import Sequence

from convgen.ir.conv import Conv
from convgen.kernels.conv.narrow.patching import Patched, Patching, patchings
from convgen.kernels.core.cost import Work
from convgen.kernels.core.family import Family, OtherKind, Parameter, Plan
from convgen.kernels.core.task import Task
from convgen.kernels.core.tensor_maps import matrix_map, patch_map, unmappable
from convgen.kernels.core.tile_grid import PersistentGrid
from convgen.kernels.gemm.wgmma.family import THREADS

MOST_CHANNELS = 96
MOST_TAPS = 49  # the main loop is unrolled


class Narrow(Family[Conv, Patching]):
    name = "narrow"
    ops = (Conv,)
    purpose = "few channels, so the weights stay on chip and each input patch is loaded once"

    def declines(self, task: Task[Conv]) -> str | None:
        op = task.op
        if max(op.in_channels, op.out_channels) > MOST_CHANNELS or op.groups > 1:
            return OtherKind(f"it takes one group of up to {MOST_CHANNELS} channels")
        if max(op.window.stride) > 1 or op.window.rank > 3:
            return OtherKind("it takes layers of stride 1")
        if task.dtype.bytes != 2:
            return "it takes float16 and bfloat16"
        if not (task.target.features.cp_async and task.target.features.mma_k16):
            return "it needs sm_80 or later"
        if op.padding_mode != "zeros":
            return "it pads only with zeros"
        if op.window.taps > MOST_TAPS:
            return f"it takes up to {MOST_TAPS} taps"
        if task.input.alignment < task.dtype.lanes:
            return "the input does not have channels-last pixels that start on 16 bytes"
        if task.target.features.wgmma and (reason := unmappable(task.input)):
            return f"the input {reason}"
        return None if any(patchings(task)) else "the weights and a patch of input do not fit on chip"

    def schedules(self, task: Task[Conv]) -> Sequence[Patching]:
        return list(patchings(task))

    def work(self, task: Task[Conv], schedule: Patching) -> Sequence[Work]:
        return [Patched(task, schedule).work]

    def plan(self, task: Task[Conv], schedule: Patching) -> Sequence[Plan]:
        patched, hopper = Patched(task, schedule), task.target.features.wgmma
        reads: dict[str, Parameter] = {"input": task.input, "weights": patched.weights()}
        if hopper:
            # A box is wider than the tensor's channels, and TMA fills the rest of each pitch with zeros.
            reads["input"] = patch_map(task.input, task.samples, patched.box, patched.pitch)
            reads["weights"] = matrix_map(patched.weights(), patched.columns)
        tiles = dict(zip(("x_tile", "y_tile", "z_tile"), reversed(patched.tile_counts), strict=False))
        return [
            Plan(
                "conv/narrow/narrow_wgmma" if hopper else "conv/narrow/narrow_mma",
                task,
                reads={**reads, **task.operands},
                writes={"output": task.output},
                grid=PersistentGrid(patched.blocks_per_sm, **tiles, sample=task.samples),
                threads=THREADS if hopper else 128,
                shared_bytes=patched.shared_bytes,
                blocks_per_sm=patched.blocks_per_sm,
                values={"patched": patched, "patching": schedule},
            )
        ]
