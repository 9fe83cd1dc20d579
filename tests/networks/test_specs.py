from pathlib import Path

import pytest

import convgen
from benchmarks.sass import disassemble, main_loop, opcodes
from convgen.frontends.spec.file import read_tables
from tests.support import lowered, verify

SPECS = Path(__file__).parents[2] / "specs"
SEEDED = ["vgg16", "yolo_v1", "encoder_decoder", "unet", "dilated_1d"]


def reduced(name, size, **changes):
    """The same layers on a small picture, with a sixteenth of the channels."""
    spec = read_tables(SPECS / f"{name}.toml")
    spec["input"][2:] = [size] * len(spec["input"][2:])
    for layer in spec["layers"]:
        for key in ("out_channels", "out_features"):
            if layer.get(key, 0) >= 32:
                layer[key] = max(layer[key] // 16, 8)
        layer |= changes.get(layer["name"], {})
    return spec


@pytest.mark.parametrize(
    "spec",
    [
        reduced("yolo_v1", 64, fc2={"out_features": 1470}),
        reduced("encoder_decoder", 32, fc2={"out_features": 16}, grid={"shape": [16, 1, 1]}),
        reduced("unet", 16),
        reduced("dilated_1d", 100),
    ],
    ids=lambda spec: spec["name"],
)
def test_a_reduced_net_agrees_with_the_oracle(spec):
    assert len(verify(spec).families) > 10


@pytest.mark.parametrize("path", sorted(SPECS.glob("*.toml")), ids=lambda path: path.stem)
def test_every_spec_lowers_at_full_size(path):
    assert lowered(read_tables(path)).program.name == path.stem


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDED)
def test_a_full_net_agrees_with_the_oracle_and_spills_in_no_main_loop(name):
    net = convgen.compile(SPECS / f"{name}.toml", device="emulator")
    for kernel in (kernel for kernel in net.kernels if kernel.spill_bytes):
        assert not {"LDL", "STL"} & set(opcodes(main_loop(disassemble(kernel.cubin, kernel.name))))
    report = net.check()
    assert report.ok, str(report)
