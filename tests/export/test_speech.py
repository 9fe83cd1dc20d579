"""examples/speech, in the emulator behind the stand-in runtime."""

import ctypes
import runpy
import wave
from pathlib import Path

import numpy as np
import pytest

import convgen
from convgen.checkpoint import seeded_checkpoint
from convgen.emit.c_launcher import nvcc_options
from convgen.frontends.spec.build import build_spec
from tests.export.standin_runtime import emulated, link, needs_nvcc
from tests.support import conv, layer, spec_of

pytestmark = needs_nvcc

EXAMPLE = Path(__file__).parents[2] / "examples" / "speech"


def speaker(folder, arch):
    """A function that runs the example's `main` on files of features."""
    options = (*nvcc_options(arch).split(), "-DWITH_MEMORY", f"-I{folder}")
    library = link(folder / "speak.so", *options, folder / "decoder.cu", EXAMPLE / "speak.cpp")
    runtime = emulated(library, folder)

    def speak(*paths):
        arguments = [str(each).encode() for each in ("speak", folder / "decoder.weights", *paths)]
        status = library.main(len(arguments), (ctypes.c_char_p * len(arguments))(*arguments))
        assert not runtime.errors
        return status

    return speak


def assert_speaks(speak, folder, features, reference):
    """Each sample is the reference's, to the rounding of 16 bits and as much again."""
    paths = [folder / f"{each.shape[1]}.f32" for each in features]
    for each, path in zip(features, paths, strict=True):
        each.tofile(path)
    assert speak(*paths) == 0
    for each, path in zip(features, paths, strict=True):
        with wave.open(str(path.with_suffix(".wav"))) as file:
            assert file.getparams()[:3] == (1, 2, 22050)
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        expected = np.float64(reference(each[None])[0, 0]) * 32767
        assert np.abs(expected).max() > 100
        np.testing.assert_allclose(
            np.float64(samples), expected, rtol=0, atol=1, equal_nan=False, strict=True
        )


def test_a_seeded_decoder(tmp_path, capfd):
    layers = [
        conv(8, 7, padding=3, activation="leaky_relu"),
        conv(4, 8, op="conv_transpose", stride=4, padding=2, name="up"),
        conv(4, 3, padding=3, dilation=3, name="wide"),
        layer("add", "up", "wide"),
        conv(1, 7, padding=3, activation="tanh"),
    ]
    spec = spec_of([1, 6, "frames"], *layers, dtype="float32", layout="channels_first", sizes={"frames": 16})
    graph = build_spec(spec).graph
    net = convgen.compile(spec, seeded_checkpoint(graph.stored_weights, graph.dtype), device="emulator")
    speak = speaker(net.build(tmp_path, "decoder"), "sm_80")
    features = [np.random.default_rng(n).standard_normal((6, n), np.float32) for n in (1, 7, 70)]
    assert_speaks(speak, tmp_path, features, net.reference)

    for size in (0, 25):
        (tmp_path / "cut.f32").write_bytes(bytes(size))
        assert speak(tmp_path / "cut.f32") == 1 and "no number of frames" in capfd.readouterr().err
    assert not (tmp_path / "cut.wav").exists()


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_trained_decoder_agrees_with_onnx_runtime(tmp_path, arch):
    onnxruntime = pytest.importorskip("onnxruntime")
    decoder = runpy.run_path(EXAMPLE / "prepare.py")["prepare"](tmp_path, arch)
    session = onnxruntime.InferenceSession(decoder.SerializeToString())
    hello = np.fromfile(tmp_path / "hello.f32", np.float32).reshape(192, -1)
    # The emulator is slow, so it gets a few frames from within a word.
    features = [np.ascontiguousarray(hello[:, 15 : 15 + frames]) for frames in (1, 2, 5)]
    speak = speaker(tmp_path / "decoder", arch)
    assert_speaks(speak, tmp_path, features, lambda x: session.run(None, {decoder.graph.input[0].name: x})[0])
