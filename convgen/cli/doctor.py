import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from typing import Literal

import typer

from convgen import __version__, api, nvrtc
from convgen.base import cache
from convgen.cli import options
from convgen.cli.printing import print_json, print_table
from convgen.errors import DeviceError, Error
from convgen.runtime.gpu import driver
from convgen.runtime.gpu.device import open_gpu
from convgen.runtime.gpu.fitting import require_driver, target_for

_EXTRAS = {"onnx": "ONNX models", "torch": "PyTorch modules and cuDNN's times"}
_PROBE = {
    "name": "doctor",
    "input": [1, 2, 4, 4],
    "layers": [{"op": "conv", "out_channels": 2, "kernel_size": 3, "algorithm": "direct"}],
}


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "absent", "FAILED"]  # convgen works without what is absent
    detail: str


def command(json: options.Json = False) -> None:
    """Show the versions, the driver, the GPUs and the cache, with the remedy for what is missing."""
    findings = list(_findings())
    ok = all(finding.status != "FAILED" for finding in findings)
    if json:
        print_json({"ok": ok, "findings": [asdict(finding) for finding in findings]})
    else:
        print_table(("", "part", "finding"), [(f.status, f.subject, f.detail) for f in findings])
    if not ok:
        raise typer.Exit(1)


def _findings() -> Iterator[Finding]:
    yield Finding("Python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Finding("convgen", "ok", f"{__version__} in {os.path.dirname(api.__file__)}")
    yield _package("cuda-bindings", "run `pip install cuda-bindings`")
    for extra, purpose in _EXTRAS.items():
        yield _package(extra, f"for {purpose}, install convgen's [{extra}] extra")
    yield _cache()
    yield (compiler := _tried("NVRTC", _nvrtc))
    if compiler.status != "ok":
        return
    yield _tried("emulator", lambda: _probe("emulator"))
    try:
        count = driver.device_count()
    except DeviceError as error:
        yield Finding("driver", "absent", f"{error}; all but bench and tune work in the emulator")
        return
    yield _tried("driver", _driver)
    for ordinal in range(count):
        yield _tried(f"cuda:{ordinal}", partial(_gpu, ordinal))


def _tried(subject: str, describe: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, "ok", describe())
    except Error as error:
        return Finding(subject, "FAILED", str(error))


def _package(name: str, remedy: str) -> Finding:
    try:
        return Finding(name, "ok", metadata.version(name))
    except metadata.PackageNotFoundError:
        return Finding(name, "absent", f"not installed; {remedy}")


def _cache() -> Finding:
    folder = cache.folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [entry.stat().st_size for entry in os.scandir(folder) if not entry.name.endswith(".tmp")]
    except OSError as error:
        remedy = "set CONVGEN_CACHE_DIR to a folder that can be written"
        return Finding("cache", "absent", f"{folder}: {error.strerror}; {remedy}")
    return Finding(
        "cache", "ok", f"{folder}: {len(sizes):,} entries, {sum(sizes) / 1e6:.1f} MB; safe to delete"
    )


def _nvrtc() -> str:
    known = nvrtc.capabilities()
    return "{}.{}".format(*nvrtc.version()) + f", for sm_{min(known)} to sm_{max(known)}"


def _driver() -> str:
    require_driver()
    return "runs CUDA up to {}.{}".format(*driver.version())


def _gpu(ordinal: int) -> str:
    gpu = open_gpu(ordinal)
    return (
        f"{gpu.card}, sm_{gpu.capability}, {gpu.sm_count} SMs, {gpu.memory_bytes / 2**30:.0f} GiB; "
        f"planned as {target_for(gpu).name}; {_probe(gpu.name)}"
    )


def _probe(device: str) -> str:
    if not (report := api.compile(_PROBE, device=device).check()):
        raise DeviceError(report.verdict)
    return "a small convolution agrees with the oracle"
