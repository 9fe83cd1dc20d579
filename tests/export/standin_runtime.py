"""The Python side of standin_runtime.cpp: the CUDA runtime's calls, on anything that acts as a Device."""

import ctypes
import shutil
import subprocess
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from convgen.emulator import parameter_sizes
from convgen.export.folder import read_folder
from convgen.ir.size import Size
from convgen.nvrtc import compile_cuda
from convgen.program.records import Launch, MapType, TensorMap
from convgen.runtime.emulated import EmulatedDevice

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

INVALID_VALUE, NEWER_DRIVER, UNKNOWN = 1, 36, 999
_HANDLER = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, c_int, ctypes.POINTER(ctypes.c_ssize_t))


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def link(library, *parts):
    """A shared library of the parts and the stand-in, with no symbol left for a real runtime to give."""
    source = Path(__file__).with_suffix(".cpp")
    run(
        "nvcc",
        "-shared",
        "-cudart=none",
        "-Xcompiler=-fPIC",
        "-Xlinker=-z,defs,-Bsymbolic",
        source,
        *parts,
        "-o",
        library,
    )
    return ctypes.CDLL(str(library))


class Runtime:
    """`parameter_sizes(kernel)` says how many bytes each of a kernel's parameters has."""

    def __init__(self, library, device, parameter_sizes, module=None, driver=13020):
        self.device, self.parameter_sizes, self.module, self.driver = device, parameter_sizes, module, driver
        self.calls, self.streams, self.limits, self.errors = [], set(), {}, []
        self.ordinal = 0
        self.failing_call = None  # its position among all calls
        self.has_encoders = True
        self._handler = _HANDLER(self._handle)
        library.set_handler(self._handler)

    def _handle(self, call, count, values):
        self.calls.append(call.decode())
        if len(self.calls) - 1 == self.failing_call:
            return 700 + self.failing_call
        try:
            getattr(self, call.decode())(*values[:count])
        except Exception as error:  # it cannot travel through C
            self.errors.append(error)
            return UNKNOWN
        return 0

    def get_device(self, result):
        c_int.from_address(result).value = self.ordinal

    def driver_version(self, result):
        c_int.from_address(result).value = self.driver

    def sm_count(self, result, ordinal):
        assert ordinal == self.ordinal
        c_int.from_address(result).value = self.device.sm_count

    def allow_shared(self, name, size):
        self.limits[self.ordinal, _text(name)] = size

    def entry_point(self, name, result, version, tiled, im2col):
        assert 12000 <= version <= self.driver
        functions = {"cuTensorMapEncodeTiled": tiled, "cuTensorMapEncodeIm2col": im2col}
        c_void_p.from_address(result).value = functions[_text(name)] if self.has_encoders else None

    def encode_tiled(self, result, data_type, rank, address, sizes, strides, box, *access):
        self._encode(
            result, data_type, rank, address, sizes, strides, _read(c_uint32, box, rank), (), *access
        )

    def encode_im2col(self, result, data_type, rank, address, sizes, strides, lower, upper, *rest):
        corners = (_read(c_int, lower, rank - 2), _read(c_int, upper, rank - 2))
        self._encode(result, data_type, rank, address, sizes, strides, rest[:2], corners, *rest[2:])

    def _encode(self, result, data_type, rank, address, sizes, strides, box, corners, steps, *modes):
        interleave, swizzle, promotion, fill = modes
        assert result % 64 == interleave == fill == 0
        layout = (_read(c_uint64, strides, rank - 1), box, _read(c_uint32, steps, rank), swizzle, promotion)
        tensor_map = TensorMap(None, MapType(data_type), (), *layout, *corners)
        ctypes.memmove(result, self.device.encode(tensor_map, address, _read(c_uint64, sizes, rank)), 128)

    def memset(self, address, value, size, stream):
        assert value == 0
        self.streams.add(stream)
        self.device.zero(address, size)

    def launch(self, name, blocks, threads, shared_bytes, overlaps, arguments, stream):
        kernel = _text(name)
        assert shared_bytes <= self.limits.get((self.ordinal, kernel), 48 * 1024)
        self.streams.add(stream)
        sizes = self.parameter_sizes(kernel)
        parameters = list(map(ctypes.string_at, _read(c_void_p, arguments, len(sizes)), sizes))
        launch = Launch(kernel, Size.of(0), threads, shared_bytes, (), bool(overlaps))
        self.device.launch(self.module, launch, blocks, parameters)

    def malloc(self, result, size):
        c_void_p.from_address(result).value = self.device.allocate(size) if size else None

    def free(self, address):
        self.device.free(address)

    def upload(self, address, host, size):
        self.device.write(address, np.frombuffer(ctypes.string_at(host, size), np.uint8))

    def download(self, host, address, size):
        ctypes.memmove(host, self.device.read(address, size).tobytes(), size)


def emulated(library, folder):
    manifest, source = read_folder(Path(folder))
    ptx = compile_cuda(source, manifest.program.arch, f"{manifest.program.name}.cu").ptx
    return Runtime(library, EmulatedDevice(), partial(parameter_sizes, ptx), ptx)


def _read(element, address, count):
    return tuple((element * count).from_address(address))


def _text(address):
    return ctypes.string_at(address).decode()
