"""A stand-in for the CUDA driver, as strict as cuda.h, whose kernels run in the emulator.

A process started with `environment()` finds it as libcuda.so.1, so convgen's real GPU path runs there.
Its clock counts instructions. It says nothing about speed.
"""

import json
import os
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

_VARIABLE = "STANDIN_GPU"


@dataclass(frozen=True)
class Card:
    """Two of these are fitted. A planted defect strikes the kernels whose names contain its text."""

    capabilities: tuple[int, ...] = (80, 80)
    version: int = 13000
    memory: int = 1 << 30
    hangs: str = ""
    faults: str = ""
    writes_nothing: str = ""

    def variables(self):
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def of_this_process(cls):
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))


def environment(folder):
    """Builds the library in a folder, and gives the variables under which a new process loads it."""
    here = Path(__file__).parent
    subprocess.run(
        ["cc", "-shared", "-fPIC", here / "libcuda.c", "-o", Path(folder, "libcuda.so.1")], check=True
    )

    def first_in(variable, entry):
        return os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))

    return {
        "LD_LIBRARY_PATH": first_in("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": first_in("PYTHONPATH", here.parents[1]),
    }
