"""A net that nvcc linked into a C++ program, against the oracle: alone, in two threads, and captured."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import convgen
from benchmarks.families import RESIDUAL
from benchmarks.gpu.run import CARRIED, Skipped
from benchmarks.sample import Sample, conv
from convgen import oracle
from convgen.check import seeded_inputs
from convgen.checkpoint import pack_weights, seeded_checkpoint
from convgen.emit.c_launcher import header_text
from convgen.errors import CompileError, KernelFault
from convgen.measure.bench import WrongResult

ARCHES = {"sm_80": "-arch=sm_80", "sm_90": "-gencode=arch=compute_90a,code=sm_90a"}
# Two launches that overlap, with a workspace. The first splits its sums, so it needs cleared counters.
NET = Sample(
    "net", [2, 256, 6, 7], [conv("auto", 256, 3, padding=1), RESIDUAL, {"op": "max_pool", "kernel_size": 2}]
)
WAYS = ("plain", "thread_0", "thread_1", "capture")
MAIN = Path(__file__).with_suffix(".cpp")


def prepare() -> None:
    """For a GPU machine with no nvcc."""
    shutil.rmtree(CARRIED / "linked", ignore_errors=True)
    if shutil.which("nvcc"):
        for arch in ARCHES:
            _program(_net(arch))


def run(arch: str) -> None:
    net = _net(arch)
    graph, order = net.spec.graph, net.program.layout.order(len(NET.input))
    checkpoint = seeded_checkpoint(graph.stored_weights, graph.dtype)
    x = graph.dtype.store(seeded_inputs(graph, NET.input[0])["input"])
    expected = oracle.expect(graph, *graph.outputs.values(), {"input": x}, checkpoint, False)
    value, bound = (array.transpose(order).ravel() for array in (expected.value, expected.bound))
    with tempfile.TemporaryDirectory() as folder:
        pack_weights(net.program, checkpoint).tofile(Path(folder, "weights"))
        np.ascontiguousarray(x.transpose(order)).tofile(Path(folder, "input"))
        done = subprocess.run([_program(net), str(len(x))], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise KernelFault(f"status {done.returncode}: {done.stderr}")
        results = {way: np.fromfile(Path(folder, way), graph.dtype.numpy) for way in WAYS}
    if wrong := [way for way, y in results.items() if not (np.abs(y - value) <= bound).all()]:
        raise WrongResult(f"it disagrees with the oracle in: {', '.join(wrong)}")


def _net(arch: str) -> convgen.Net:
    return convgen.compile(NET.spec, arch=arch, device="emulator")


def _program(net: convgen.Net) -> Path:
    files = {"net.cu": net.source, "net.h": header_text(net.program), "main.cpp": MAIN.read_text()}
    program = CARRIED / "linked" / hashlib.sha256("".join(files.values()).encode()).hexdigest()[:16]
    if program.exists():
        return program
    if not shutil.which("nvcc"):
        raise Skipped("there is no nvcc, and `gpu.sh prepare` has not built it from this source")
    program.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        command = ["nvcc", "-std=c++17", ARCHES[net.program.arch], "net.cu", "main.cpp", "-o", program]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stdout + done.stderr)
    return program
