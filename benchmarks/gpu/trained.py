"""Trained ResNet-50 classifies a photograph on the card, with `convgen run`, as PyTorch does on the CPU."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.first_contact import DEVICE
from benchmarks.gpu.run import CARRIED, ROOT, Skipped
from convgen.measure.bench import WrongResult

FOLDER = CARRIED / "resnet50"
WEIGHTS, PHOTOGRAPH, EXPECTED = (FOLDER / name for name in ("weights.safetensors", "cat.png", "pytorch.npy"))
TOLERANCE = 0.01


def prepare() -> None:
    """The filters travel as float16, which halves the file. PyTorch's answer is from the float32 ones."""
    from tests.networks import resnet  # needs PyTorch

    _, weights = resnet.trained(50)
    FOLDER.mkdir(parents=True, exist_ok=True)
    save_file({key: (w.half() if w.ndim > 1 else w).numpy() for key, w in weights.items()}, WEIGHTS)
    resnet.photograph().save(PHOTOGRAPH)
    np.save(EXPECTED, resnet.probabilities(weights, resnet.prepared(resnet.photograph())))


def classify() -> None:
    if not EXPECTED.exists():
        raise Skipped("`gpu.sh prepare` has not fetched its weights")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "probabilities.npy")
        options = ["--weights", WEIGHTS, "--input", PHOTOGRAPH, "-o", result, "--device", DEVICE]
        # A family that fails its first meeting with the card gives way with a warning, which must count here.
        command = [
            sys.executable,
            "-Werror::UserWarning",
            "-m",
            "convgen",
            "run",
            ROOT / "specs/resnet50.toml",
        ]
        done = subprocess.run([*command, *options], capture_output=True, text=True)
        if done.returncode:
            raise WrongResult(done.stderr[-2000:])
        actual, expected = np.load(result), np.load(EXPECTED)
    distance = np.abs(actual - expected).max()
    print(f"{done.stdout}the farthest probability is {distance:.4f} from PyTorch's", flush=True)
    if not distance <= TOLERANCE or actual.argmax() != expected.argmax():
        raise WrongResult(
            f"class {actual.argmax()} for {expected.argmax()}, and a probability {distance:.4f} away"
        )
