"""A net's executors: one for each GPU, and for each form of the weights that come with a call."""

import threading
from functools import partial

from convgen.checkpoint import pack_buffers
from convgen.compiler.lowering.lower import Compilation
from convgen.compiler.lowering.packing import with_packing
from convgen.errors import SpecError
from convgen.net.arguments import check_weights
from convgen.nvrtc import Binary
from convgen.program.records import Program, Strided
from convgen.runtime.executor import Executor, PackedWeights
from convgen.runtime.selection import EMULATOR, compile_for, load_on

Live = tuple[tuple[str, Strided], ...]  # the weights that come with a call, by their keys


class Loader:
    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._program = compilation, compilation.program
        self.loaded: dict[tuple[str, Live], Executor] = {}
        self._packing: dict[Live, tuple[Program, str]] = {}
        self._lock = threading.Lock()

    def executor(self, device: str, binary: Binary, packed: PackedWeights | None, live: Live) -> Executor:
        """For the `live` weights, or else for the net's own, which are `packed`."""
        if live:
            load = partial(self._load_live, device, binary, live)
        elif packed is not None:
            load = partial(self.load, device, binary, packed)
        else:
            raise SpecError(
                f"{self._program.name} has no weights; pass weights= or --weights to run it, or only check it"
            )
        if device == EMULATOR:  # it serves one thread, and loading it costs little beside a run
            return load()
        with self._lock:
            if (device, live) not in self.loaded:
                self.loaded[device, live] = load()
        return self.loaded[device, live]

    def load(self, device: str, binary: Binary, packed: PackedWeights) -> Executor:
        """A new one, which is not kept."""
        return load_on(device, self._program, self._fitted(device, binary), packed)

    def _load_live(self, device: str, binary: Binary, live: Live) -> Executor:
        if live not in self._packing:
            check_weights(self._compilation.spec.graph, tensors := dict(live))
            self._packing[live] = with_packing(self._program, tensors)
        program, text = self._packing[live]
        constants, packer = dict(pack_buffers(program, {})), compile_for(device, program, text)
        return load_on(device, program, self._fitted(device, binary).beside(packer), constants)

    def _fitted(self, device: str, binary: Binary) -> Binary:
        """A GPU may be another than the net was compiled on: the input's own, or one in another process."""
        return binary if device == EMULATOR else compile_for(device, self._program, self._compilation.source)
