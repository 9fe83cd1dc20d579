"""Moves between registers, and between address spaces."""

import numpy as np

from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles
from convgen.emulator.heap import FIRST_SLOT, LOCAL_WINDOW, SHARED_WINDOW, SLOT_SHIFT
from convgen.emulator.lanes import Fault, Lanes
from convgen.emulator.scalars import BITS, INTEGERS, TYPES, join, split
from convgen.emulator.syntax import Operand, Register, Symbol, Vector

# Constants live in global memory, whose addresses are generic already.
WINDOWS = {
    **dict.fromkeys(("shared", "shared::cta", "shared::cluster"), SHARED_WINDOW),
    **dict.fromkeys(("global", "const"), 0),
    "local": LOCAL_WINDOW,
}
TIMERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


@handles("mov")
def move(d: Decoder) -> Run:
    name = d.need(*BITS, *INTEGERS, "f32", "f64", "pred")
    target, source = d.operands(2)
    if isinstance(source, Vector) and len(source.items) > 1:
        part = _part(d, source, name)
        pieces, write = [d.source(item, part) for item in source.items], d.target(target, name)
        return lambda cohort, r, lanes: write(
            r, join([piece(r) for piece in pieces]).view(TYPES[name])[..., 0]
        )
    if isinstance(target, Vector) and len(target.items) > 1:
        return _unpack(d, target, source, name)
    if isinstance(source, Symbol) and source.name in TIMERS:  # they count instructions, not time
        write = d.target(target, name)
        return lambda cohort, r, lanes: write(r, np.full((1, 1), cohort.steps).astype(TYPES[name]))
    if isinstance(source, Register) and isinstance(target, Register) and source.bits == target.bits > 1:
        # Not a look at the value: compilers rename accumulators while a wgmma is still filling them.
        old, new = d.register(source), d.register(target, written=True)
        return lambda cohort, registers, lanes: registers.__setitem__(new, registers[old])
    return d.compute(lambda a: a, name, name)


def _part(d: Decoder, vector: Vector, name: str) -> str:
    part = f"b{8 * TYPES[name].itemsize // len(d.items(vector, 2, 4))}"
    if part not in TYPES:
        raise Fault(f"a .{name} has no {len(vector.items)} parts")
    return part


def _unpack(d: Decoder, target: Vector, source: Operand, name: str) -> Run:
    part = _part(d, target, name)
    whole, writers = d.source(source, name), [d.target(item, part) for item in target.items]

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        pieces = split(whole(registers), TYPES[part])
        for position, write in enumerate(writers):
            write(registers, pieces[..., position])

    return run


@handles("cvta")
def convert_address(d: Decoder) -> Run:
    function = np.subtract if d.take("to") else np.add
    window, name = WINDOWS.get(d.need(*WINDOWS, "param", "param::entry")), d.need("u64")
    target, source = d.operands(2)
    write, read = d.target(target, name), d.source(source, name)

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        write(registers, function(read(registers), cohort.launch.parameters if window is None else window))

    return run


@handles("isspacep")
def is_in_space(d: Decoder) -> Run:
    slot = WINDOWS[d.need("shared", "shared::cta", "local", "global")] >> SLOT_SHIFT
    return d.compute(
        lambda a: a >> SLOT_SHIFT == slot if slot else a >> SLOT_SHIFT >= FIRST_SLOT, "pred", "u64"
    )
