"""The stand-in's state: memory, contexts, streams and captures.

Queued work runs as late as the rules allow, and streams take turns. So a missing wait reads memory that
nothing wrote, an early free is seen, and two streams that share a workspace spoil each other's results.
"""

import itertools
import threading
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum

from convgen.emulator import Machine
from convgen.errors import KernelFault
from tests.standin import Card

Status = IntEnum(
    "Status",
    {
        "INVALID_VALUE": 1,
        "OUT_OF_MEMORY": 2,
        "NO_DEVICE": 100,
        "INVALID_DEVICE": 101,
        "INVALID_CONTEXT": 201,
        "NO_BINARY_FOR_GPU": 209,
        "UNSUPPORTED_PTX_VERSION": 222,
        "INVALID_HANDLE": 400,
        "ILLEGAL_STATE": 401,
        "NOT_FOUND": 500,
        "NOT_READY": 600,
        "ILLEGAL_ADDRESS": 700,
        "NOT_SUPPORTED": 801,
        "CAPTURE_UNSUPPORTED": 900,
        "CAPTURE_INVALIDATED": 901,
        "CAPTURE_ISOLATION": 905,
        "CAPTURE_IMPLICIT": 906,
        "CAPTURED_EVENT": 907,
        "UNKNOWN": 999,
    },
)
GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # CUstreamCaptureMode
LEGACY, PER_THREAD = 1, 2


class Refusal(Exception):
    """A call fails with this status."""


def require(condition, status, why):
    if not condition:
        raise Refusal(Status[status], why)


@dataclass(eq=False)
class Work:
    run: object = None
    uses: tuple = ()  # the allocations and modules that must outlive it
    label: str = ""


@dataclass(eq=False)
class Queued:
    work: Work
    after: list
    ended_at: int | None = None


@dataclass(eq=False)
class Capture:
    id: int
    mode: int
    thread: int
    work: list = field(default_factory=list)
    valid: bool = True


@dataclass(eq=False)
class Stream:
    ordinal: int
    id: int
    blocking: bool
    legacy: bool = False
    last: Queued | None = None
    capture: Capture | None = None


@dataclass(eq=False)
class Event:
    ordinal: int
    timed: bool
    mark: Queued | Capture | None = None


@dataclass(eq=False)
class Allocation:
    ordinal: int
    address: int
    size: int
    by_library: bool


class Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode, self.streams = [], GLOBAL, {}


class System:
    def __init__(self):
        self.lock = threading.RLock()
        self.numbers = itertools.count(0x1000, 16)
        self.reset()

    def reset(self):
        self.card = Card.of_this_process()
        self.machine, self.thread = Machine(), Thread()
        self.objects, self.allocations, self.pending = {}, {}, []
        self.streams = [Stream(n, next(self.numbers), True, True) for n in range(len(self.card.capabilities))]
        self.retained = set()
        self.clock, self.fault = 0, None
        self.calls, self.complaints = Counter(), []
        self.ran, self.launched = [], []  # each kernel's name; its grid and the addresses it was given

    def register(self, thing):
        handle = next(self.numbers)
        self.objects[handle] = thing
        return handle

    def find(self, handle, kind, forget=False):
        require(isinstance(self.objects.get(handle), kind), "INVALID_HANDLE", f"no such {kind.__name__}")
        return self.objects.pop(handle) if forget else self.objects[handle]

    def current(self):
        """The ordinal of the thread's context. A fault is sticky."""
        require(self.thread.contexts, "INVALID_CONTEXT", "no context is current")
        require(not self.fault, "ILLEGAL_ADDRESS", self.fault)
        return self.thread.contexts[-1]

    def allocate(self, ordinal, size, by_library=False):
        used = sum(block.size for block in self.allocations.values() if block.ordinal == ordinal)
        require(used + size <= self.card.memory, "OUT_OF_MEMORY", "")
        address = self.machine.allocate(size)
        self.allocations[address] = Allocation(ordinal, address, size, by_library)
        return address

    def holding(self, address, size, ordinal):
        for block in self.allocations.values():
            if block.address <= address <= block.address + block.size - size:
                require(block.ordinal == ordinal, "INVALID_VALUE", "the memory is another GPU's")
                return block
        raise Refusal(Status.INVALID_VALUE, f"{size} bytes at {address:#x} lie in no allocation")

    def require_idle(self, thing):
        busy = not self.fault and any(thing in queued.work.uses for queued in self.pending)
        require(
            not busy, "ILLEGAL_STATE", f"this {type(thing).__name__} is released while work still needs it"
        )

    def new_stream(self, ordinal, blocking):
        self.streams.append(Stream(ordinal, next(self.numbers), blocking))
        return self.streams[-1]

    def stream(self, handle, ordinal=None):
        ordinal = self.current() if ordinal is None else ordinal
        if handle == PER_THREAD and ordinal not in self.thread.streams:
            self.thread.streams[ordinal] = self.new_stream(ordinal, True)
        if handle == PER_THREAD:
            return self.thread.streams[ordinal]
        return self.streams[ordinal] if handle in (0, LEGACY) else self.find(handle, Stream)

    def own_stream(self, handle):
        stream = self.stream(handle)
        require(stream.ordinal == self.current(), "INVALID_HANDLE", "the stream is another context's")
        return stream

    def implicit_peers(self, stream):
        """The legacy stream and the blocking streams of its GPU wait for each other."""
        alike = (other for other in self.streams if other.ordinal == stream.ordinal and other.blocking)
        return [other for other in alike if stream.blocking and other.legacy != stream.legacy]

    def enqueue(self, stream, work, after=()):
        if stream.capture:
            require(stream.capture.valid, "CAPTURE_INVALIDATED", "")
            return stream.capture.work.append(work)
        peers = self.implicit_peers(stream)
        self.forbid_during(
            [peer.capture for peer in peers], "CAPTURE_IMPLICIT", "the legacy stream is in use"
        )
        earlier = [stream.last, *after, *(peer.last for peer in peers)]
        stream.last = Queued(work, [queued for queued in earlier if queued and queued.ended_at is None])
        self.pending.append(stream.last)
        return stream.last

    def record(self, stream):
        return stream.capture or self.enqueue(stream, Work())

    def wait(self, stream, mark):
        if isinstance(mark, Capture):
            require(stream.capture in (None, mark) and not stream.legacy, "CAPTURE_ISOLATION", "cannot join")
            stream.capture = mark
        elif mark:
            self.forbid_during([stream.capture], "CAPTURE_ISOLATION", "a capture waits for work outside it")
            self.enqueue(stream, Work(), [mark])

    def forbid_during(self, captures, status, why):
        for capture in filter(None, captures):
            capture.valid = False
        require(not any(captures), status, why)

    def unsafe(self):
        """A call that cuda.h names potentially unsafe during a capture."""
        mode, me = self.thread.mode, threading.get_ident()
        captures = [
            capture
            for capture in filter(None, (stream.capture for stream in self.streams))
            if mode != RELAXED
            and (capture.mode != RELAXED if capture.thread == me else capture.mode == mode == GLOBAL)
        ]
        self.forbid_during(captures, "CAPTURE_UNSUPPORTED", "unsafe during a capture")

    def finish(self, *ends):
        """Runs this work and all that it waits for, and nothing else."""
        needed, unseen = set(), [end for end in ends if end]
        while unseen:
            queued = unseen.pop()
            if queued.ended_at is None and queued not in needed:
                needed.add(queued)
                unseen += queued.after
        while needed:
            ready = [q for q in self.pending if q in needed and all(a.ended_at is not None for a in q.after)]
            for queued in ready:
                self._run(queued)
                needed.remove(queued)
        require(not self.fault, "ILLEGAL_ADDRESS", self.fault)

    def _run(self, queued):
        try:
            if queued.work.run and not self.fault:
                queued.work.run()
        except KernelFault as fault:
            self.fault = str(fault)
        if queued.work.label:
            self.ran.append(queued.work.label)
        queued.ended_at, queued.after = self.clock, []
        self.pending.remove(queued)


system = System()
