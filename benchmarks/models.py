"""Whole networks, from PyTorch through ONNX to the generated kernels, against ONNX Runtime.

    python -m benchmarks.models [NAME ...] [--dtype float16] [--exporter dynamo] [--size 224]
    python -m benchmarks.models --time-build

The classifiers have trained weights from the Hugging Face hub, and need timm. The others have seeded ones.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import numpy as np
import onnxruntime
import skimage
import torch

import convgen
from benchmarks.zoo import audio, detection, generation, segmentation
from benchmarks.zoo.seeding import seeded
from convgen.ir.dtypes import Array

# The largest error of any element, as a share of the largest element.
TOLERANCES = {"float32": 1e-4, "tfloat32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}


@dataclass(frozen=True)
class Network:
    build: Callable[[], torch.nn.Module]
    size: int  # of the photograph
    prepare: Callable[[Array], Array] = lambda picture: picture
    trained: bool = False
    splits: tuple[int, ...] = ()  # channels where the output changes its scale, so each part is judged alone


def _import_timm() -> ModuleType:
    """It imports torchvision for its data loading and for other models. These need none of that."""
    parts = "", ".transforms", ".transforms.functional", ".ops", ".ops.misc", ".datasets", ".models"
    stubs = [] if importlib.util.find_spec("torchvision") else [f"torchvision{part}" for part in parts]
    sys.modules.update({name: MagicMock(__spec__=None) for name in stubs})
    timm = importlib.import_module("timm")
    for name in stubs:
        del sys.modules[name]
    return timm


def classifier(name: str) -> Network:
    def build() -> torch.nn.Module:
        return _import_timm().create_model(name, pretrained=True).eval()

    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return Network(build, 224, lambda picture: (picture - mean) / std, trained=True)


def _as_latents(picture: Array) -> Array:
    return 4 * np.concatenate([picture, picture.mean(1, keepdims=True)], 1) - 2


def _as_spectrogram(picture: Array) -> Array:
    return skimage.transform.resize(picture.mean(1), (1, 80, picture.shape[-1])) * 4 - 2


NETWORKS = {
    "resnet50": classifier("resnet50.a1_in1k"),
    "mobilenetv2": classifier("mobilenetv2_100.ra_in1k"),
    "mobilenetv3": classifier("mobilenetv3_small_100.lamb_in1k"),
    "convnext": classifier("convnext_atto.d2_in1k"),
    "detector": Network(lambda: seeded(detection.Detector()), 224, splits=(4,)),
    "unet": Network(lambda: seeded(segmentation.UNet()), 100),
    "vae_decoder": Network(lambda: seeded(generation.vae_decoder(width=64)), 8, _as_latents),
    "whisper_front": Network(lambda: seeded(audio.whisper_front()), 3000, _as_spectrogram),
}


def photograph(size: int) -> Array:
    """A cat, as [1, 3, size, size] from 0 to 1."""
    square = skimage.data.chelsea()[:, 75:375]
    return skimage.transform.resize(square, (size, size)).transpose(2, 0, 1)[None].astype(np.float32)


def export(module: torch.nn.Module, x: Array, path: Path, exporter: str) -> Path:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(x),), path, dynamo=exporter == "dynamo", verbose=False)
    return path


def compare(name: str, folder: Path, arguments: argparse.Namespace) -> bool:
    network = NETWORKS[name]
    x = np.ascontiguousarray(network.prepare(photograph(arguments.size or network.size)), np.float32)
    path = export(network.build(), x, folder / f"{name}.onnx", arguments.exporter)
    session = onnxruntime.InferenceSession(path)
    (expected,) = session.run(None, {session.get_inputs()[0].name: x})
    net = convgen.compile(path, dtype=arguments.dtype, device=arguments.device)
    actual = net(x).astype(np.float32)

    parts = zip(*(np.split(y, network.splits, axis=1) for y in (actual, expected)), strict=True)
    error = np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in parts])
    ok = actual.shape == expected.shape and error <= TOLERANCES[arguments.dtype]
    classes = f"{actual.argmax()}, {expected.argmax()}" if network.trained else ""
    ok = ok and (not network.trained or actual.argmax() == expected.argmax())
    cells = [name, "trained" if network.trained else "seeded", "x".join(map(str, x.shape)), len(net.kernels)]
    print(
        "|", " | ".join(map(str, [*cells, f"{error:.1e}", classes, "yes" if ok else "NO"])), "|", flush=True
    )
    return bool(ok)


def time_build(folder: Path, arguments: argparse.Namespace) -> None:
    """In a new process, with an empty cache."""
    path = export(NETWORKS["resnet50"].build(), photograph(224), folder / "resnet50.onnx", arguments.exporter)
    command = [sys.executable, "-m", "convgen", "build", path, "-o", folder, "--dtype", arguments.dtype]
    before, start = os.times(), time.perf_counter()
    subprocess.run(command, check=True, env={**os.environ, "CONVGEN_CACHE_DIR": str(folder / "cache")})
    wall, after = time.perf_counter() - start, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(
        f"ResNet-50 in {arguments.dtype}, from ONNX to a built folder: {wall:.1f} s, {cpu:.1f} s of CPU time"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(NETWORKS))
    parser.add_argument("--dtype", default="float16", choices=TOLERANCES)
    parser.add_argument("--exporter", default="dynamo", choices=["dynamo", "torchscript"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", type=int)
    parser.add_argument("--time-build", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NETWORKS):
        parser.error(f"no network is called {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.time_build:
            return time_build(Path(folder), arguments)
        print("| network | weights | input | launches | error | top class: ours, theirs | agrees |")
        print("| --- " * 7 + "|")
        verdicts = [compare(name, Path(folder), arguments) for name in arguments.names or NETWORKS]
        sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
