import json
from pathlib import Path

import pytest

from convgen.export.manifest import FILE_NAME, manifest_text, read_manifest
from convgen.ir.size import Size
from convgen.program.records import TensorMap

RELEASE = Path(__file__).parents[1] / "released/0.1.0"
each_folder = pytest.mark.parametrize(
    "folder", sorted(path.parent.relative_to(RELEASE).as_posix() for path in RELEASE.glob(f"*/*/{FILE_NAME}"))
)


def as_released(batch, sm_count, per_sample=0, constant=0, divisor=1, times=1, per_sm=0):
    count = -(-(per_sample * batch + constant) // divisor) * times
    return min(count, per_sm * sm_count) if per_sm else count


def sizes_with_their_tables(program, stored):
    for name, buffer in program.buffers.items():
        yield buffer.size, stored["buffers"][name]["size"]
        yield buffer.offset, stored["buffers"][name]["offset"]
    tables = (launch for group in stored["groups"] for launch in group["launches"])
    for launch, table in zip(program.launches, tables, strict=True):
        yield launch.grid, table["grid"]
        for argument, entry in zip(launch.arguments, table["arguments"], strict=True):
            if isinstance(argument, TensorMap):
                yield from zip(argument.sizes, entry["sizes"], strict=True)
            elif "buffer" not in entry:
                yield argument, entry


@each_folder
def test_every_size_of_version_1_keeps_its_values(folder):
    stored = json.loads((RELEASE / folder / FILE_NAME).read_text())["program"]
    for size, table in sizes_with_their_tables(read_manifest(RELEASE / folder).program, stored):
        assert isinstance(size, Size)
        for batch, sm_count in [(0, 1), (1, 132), (3, 2), (127, 4), (128, 114), (100_001, 132)]:
            assert size(batch=batch, sm_count=sm_count) == as_released(batch, sm_count, **table)


@each_folder
def test_a_migrated_manifest_is_written_and_read_back_whole(folder, tmp_path):
    manifest = read_manifest(RELEASE / folder)
    (tmp_path / FILE_NAME).write_text(text := manifest_text(manifest))
    assert json.loads(text)["version"] == 3
    assert read_manifest(tmp_path) == manifest
