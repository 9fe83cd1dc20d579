from itertools import combinations, pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convgen.compiler.lowering.workspace import Lifetime, assign_offsets
from convgen.frontends.spec.file import read_tables
from convgen.ir.size import Size
from convgen.program.records import ALIGNMENT, Pointer, Role
from tests.support import lowered

SPECS = Path(__file__).parents[2] / "specs"


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 10), st.integers(1, 6)), max_size=15))
def test_buffers_alive_together_never_overlap(buffers):
    lives = {
        str(n): Lifetime(size, range(first, first + span)) for n, (size, first, span) in enumerate(buffers)
    }
    offsets, _ = assign_offsets(lives)
    for a, b in combinations(lives, 2):
        if set(lives[a].groups) & set(lives[b].groups):
            assert offsets[a] + lives[a].size <= offsets[b] or offsets[b] + lives[b].size <= offsets[a]


@pytest.mark.parametrize("name", ["resnet50", "unet"])
def test_a_net_keeps_live_buffers_apart_in_little_more_than_their_size(name):
    program = lowered(read_tables(SPECS / f"{name}.toml")).program
    touched = {}
    for index, group in enumerate(program.groups):
        for launch in group.launches:
            for argument in launch.arguments:
                if not isinstance(argument, Size):
                    pointer = argument if isinstance(argument, Pointer) else argument.base
                    touched.setdefault(pointer.buffer, []).append(index)

    peak = 0
    for index in range(len(program.groups)):
        alive = sorted(
            (buffer.offset(batch=1), buffer.size(batch=1))
            for name, buffer in program.buffers.items()
            if buffer.role is Role.ZEROED
            or (buffer.role is Role.WORKSPACE and touched[name][0] <= index <= touched[name][-1])
        )
        assert all(start % ALIGNMENT == 0 for start, _ in alive)
        assert all(start + size <= following for (start, size), (following, _) in pairwise(alive))
        peak = max(peak, sum(size for _, size in alive))
    assert program.workspace_bytes(1) <= 1.2 * peak
