"""cuda.h's types, and the way a Python function becomes a driver call."""

import ctypes
import traceback
from ctypes import POINTER, Structure, c_int, c_size_t, c_uint, c_uint64

from tests.standin.system import Refusal, Status, system

Handle = Address = c_size_t
Ints, Words, Handles = POINTER(c_int), POINTER(c_uint), POINTER(c_size_t)
CONTEXTS = 0x100  # a primary context's handle is this plus its ordinal
# What a correct program may be told. Any other refusal is kept as a complaint, which fails the test.
_EXPECTED = (Status.NOT_READY, Status.OUT_OF_MEMORY, Status.NO_DEVICE, Status.ILLEGAL_ADDRESS)
_calls = {}


def lookup(name):
    return ctypes.cast(_calls[name], ctypes.c_void_p).value if name in _calls else 0


def exported(function):
    """Its annotations are its C signature."""

    def answer(*arguments):
        with system.lock:
            system.calls[function.__name__] += 1
            try:
                function(*arguments)
            except Refusal as refusal:
                if refusal.args[0] not in _EXPECTED:
                    system.complaints.append(f"{function.__name__}: {refusal.args[1]}")
                return refusal.args[0]
            except Exception:
                system.complaints.append(traceback.format_exc())
                return Status.UNKNOWN
            return 0

    _calls[function.__name__] = ctypes.CFUNCTYPE(c_int, *function.__annotations__.values())(answer)
    return function


_GEOMETRY = [("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint)]


class Attribute(Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(Structure):
    _fields_ = (*_GEOMETRY, ("stream", Handle), ("attributes", POINTER(Attribute)), ("count", c_uint))


class KernelNode(Structure):
    _fields_ = (("function", Handle), *_GEOMETRY, ("parameters", Address), ("extra", Address))


class MemsetNode(Structure):
    _fields_ = (
        *(("address", Address), ("pitch", c_size_t), ("value", c_uint), ("element", c_uint)),
        *(("width", c_size_t), ("height", c_size_t)),
    )


class CopySide(Structure):
    _fields_ = (
        *(("x", c_size_t), ("y", c_size_t), ("memory", c_int), ("host", Address), ("device", Address)),
        *(("array", Handle), ("pitch", c_size_t)),
    )


class Copy2D(Structure):
    _fields_ = (("source", CopySide), ("target", CopySide), ("width", c_size_t), ("height", c_size_t))
