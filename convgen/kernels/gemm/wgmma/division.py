"""Which steps of which tiles each block takes. templates/device/turns.cuh.j2 works out the same at a call."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from convgen.ir.conv import Conv
from convgen.ir.dtypes import Array
from convgen.ir.shapes import ceil_div
from convgen.kernels.core.stream_k import MOST_SHARERS, MOST_UNITS, Sharing
from convgen.kernels.core.task import Task
from convgen.kernels.gemm.wgmma.product import WgmmaProblem

LEAST_SKIPPED = 0.03  # of all steps, for the kernel to look for them
LEAST_FITTED = 0.02  # of the busiest block's steps, for the kernel to carry a table of cuts
MOST_WAVES = 64  # that are followed tile by tile. More of them even out


@dataclass(frozen=True)
class Division(Sharing):
    """Its tiles may differ in length."""

    product: WgmmaProblem  # in plain ints
    tile_rows: int
    tile_channels: int
    tile_depth: int
    most_splits: int

    @property
    def task(self) -> Task[Any]:
        return self.product.task

    @cached_property
    def row_tiles(self) -> int:
        return ceil_div(self.task.batch * self.product.pixels, self.tile_rows)

    @cached_property
    def channel_tiles(self) -> int:
        return ceil_div(self.task.op.out_channels, self.tile_channels)

    @cached_property
    def tiles(self) -> int:
        return self.row_tiles * self.channel_tiles * len(self.product.phases)

    @cached_property
    def skips(self) -> bool:
        """Whether tiles leave out the taps of the outermost axis that meet only padding."""
        return self._live_share <= 1 - LEAST_SKIPPED

    @property
    def mean_steps(self) -> float:
        return self._all_steps / len(self.product.phases) * (self._live_share if self.skips else 1)

    @cached_property
    def units(self) -> int:
        """At any call, each has a step or more."""
        windows = [phase.window for phase in self.product.phases]
        fewest_taps = min(window.taps // (window.kernel[0] if self.skips else 1) for window in windows)
        return min(self._all_steps * fewest_taps // sum(window.taps for window in windows), MOST_UNITS)

    @property
    def sums(self) -> int:
        return self.tile_rows * self.tile_channels

    @cached_property
    def shift(self) -> int:
        """How far the blocks' places move from wave to wave, so that each meets long tiles and short ones."""
        if not self.skips or not self.blocks < self.tiles <= MOST_WAVES * self.blocks:
            return int(self.skips)
        return min(range(0, self.blocks, 5), key=lambda shift: self._steps_by_place(shift).max())

    @cached_property
    def fitted_cuts(self) -> list[int]:
        """A block whose whole tiles are short takes more of the shared ones."""
        if not (self._is_followed and self.shared_tiles and self.tiles > self.blocks):
            return []
        ends = np.cumsum([0, *self._lengths[-self.shared_tiles :]])
        wanted = self._lengths.sum() / self.blocks - self._whole_steps(self.shift)
        starts = np.cumsum([0, *wanted.clip(min=self._lengths.max() / MOST_SHARERS)])
        cuts = (
            np.interp(starts / starts[-1] * ends[-1], ends, np.arange(len(ends)) * self.units)
            .round()
            .astype(int)
        )
        fitted, even = (self._steps_by_place(self.shift, each).max() for each in (cuts, None))
        return cuts.tolist() if np.diff(cuts).all() and fitted <= even * (1 - LEAST_FITTED) else []

    @property
    def steps_by_block(self) -> Array:
        steps = self._steps_by_place(self.shift, np.array(self.fitted_cuts) if self.fitted_cuts else None)
        return np.roll(steps, -((self.tiles - self.shared_tiles) // self.blocks) * self.shift)

    @cached_property
    def most_steps(self) -> float:
        """Of the busiest block."""
        if self._is_followed:
            return float(self.steps_by_block.max())
        waves = self.tiles / self.blocks if self.shared_tiles else ceil_div(self.tiles, self.blocks)
        return waves * self.mean_steps

    @property
    def _is_followed(self) -> bool:
        return (self.skips or len(self.product.phases) > 1) and self.tiles <= MOST_WAVES * self.blocks

    def _whole_steps(self, shift: int) -> Array:
        """Of each block, in the order of their places after the last full wave of whole tiles."""
        whole = self.tiles - self.shared_tiles
        waves, places = np.divmod(np.arange(whole), self.blocks)
        last_places = (places + (whole // self.blocks - waves) * shift) % self.blocks
        return np.bincount(last_places, self._lengths[:whole], self.blocks)

    def _steps_by_place(self, shift: int, cuts: Array | None = None) -> Array:
        if cuts is None:
            cuts = np.arange(self.blocks + 1) * self.shared_tiles * self.units // self.blocks
        tiles, units = np.divmod(cuts, self.units)
        lengths = np.append(self._lengths[self.tiles - self.shared_tiles :], 0)
        starts = (np.cumsum(lengths) - lengths)[tiles] + units * lengths[tiles] // self.units
        return np.asarray(self._whole_steps(shift) + np.diff(starts))

    @cached_property
    def _lengths(self) -> Array:
        """The steps of each tile."""
        if self.skips:
            steps = self._live_taps(self.row_tiles) * self._all_steps // self.task.op.window.kernel[0]
            return np.repeat(steps, self.channel_tiles)
        taps = np.array([phase.window.taps for phase in self.product.phases])
        row_tile, phase = np.divmod(np.arange(self.tiles) // self.channel_tiles, len(taps))
        wave = row_tile * len(taps) * self.channel_tiles // self.blocks
        lengths: Array = taps[(phase + wave) % len(taps)] * self._all_steps // taps.sum()
        return lengths

    @cached_property
    def _all_steps(self) -> int:
        return self.product.steps(self.tile_depth)

    @cached_property
    def _live_share(self) -> float:
        (source, *others), op = self.product.sources, self.task.op
        if others or not isinstance(op, Conv) or op.window.kernel[0] == 1 or not source.reads_padding:
            return 1
        followed = min(self.row_tiles, MOST_WAVES * self.task.target.sm_count)
        return float(self._live_taps(followed).mean()) / op.window.kernel[0]

    def _live_taps(self, row_tiles: int) -> Array:
        """On the outermost axis. A tile that spans samples has every position of that."""
        task, pixels, plane = self.task, self.product.pixels, self.product.plane_pixels
        window, rows = task.op.window, np.arange(row_tiles) * self.tile_rows
        top = rows % pixels
        bottom = top + np.minimum(self.tile_rows, task.batch * pixels - rows) - 1
        ends = np.stack([np.where(bottom < pixels, top, 0), np.minimum(bottom, pixels - 1)])
        low, high = ends // plane * window.stride[0] - window.before[0]
        first = np.clip(-(high // window.dilation[0]), 0, window.kernel[0] - 1)
        last = np.clip((task.input.sizes[0] - 1 - low) // window.dilation[0], first, window.kernel[0] - 1)
        taps: Array = last - first + 1
        return taps
