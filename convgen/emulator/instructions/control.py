"""Branches, exits, and the instructions that only affect timing."""

from convgen.emulator.cohort import Cohort
from convgen.emulator.decoder import Decoder, Registers, Run, handles, nothing
from convgen.emulator.lanes import Fault, Lanes
from convgen.emulator.syntax import Operand, Symbol


def _name(operand: Operand) -> str:
    return operand.name if isinstance(operand, Symbol) else ""


def _position(d: Decoder, label: str) -> int:
    if label not in d.names.entry.labels:
        raise Fault(f"the label {label!r} is not defined")
    return d.names.entry.labels[label]


@handles("bra")
def branch(d: Decoder) -> Run:
    d.ignore("uni")
    d.targets = [_position(d, _name(d.operands(1)[0]))]
    return nothing


@handles("brx.idx")
def branch_by_table(d: Decoder) -> Run:
    d.ignore("uni")
    index, table = d.operands(2)
    labels = d.names.entry.branch_tables.get(_name(table), [""])
    d.targets, d.selector = [_position(d, label) for label in labels], d.source(index, "u32")
    return nothing


@handles("ret", "exit")
def leave(d: Decoder) -> Run:
    d.ignore("uni")
    d.targets = []
    return nothing


@handles("trap", "brkpt", "call")
def stop(d: Decoder) -> Run:
    """A call is refused only if it is reached, since most are a failed assertion's or a cold printf's."""
    d.ignore("uni")
    message = "calls are not supported: inline the function" if d.name == "call" else "the kernel trapped"

    def run(cohort: Cohort, registers: Registers, lanes: Lanes) -> None:
        raise Fault(message, int(lanes.ids[0]))

    return run


@handles("griddepcontrol.launch_dependents", "nanosleep.u32")
def timing(d: Decoder) -> Run:
    return nothing


@handles("prefetch", "prefetchu")
def prefetch(d: Decoder) -> Run:
    d.ignore(
        "global", "local", "const", "param", "L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"
    )
    return nothing


@handles("setmaxnreg")
def set_register_count(d: Decoder) -> Run:
    d.need("inc", "dec")
    d.ignore("sync", "aligned", "u32")
    d.constant(d.operands(1)[0], range(24, 257, 8))
    d.whole_warps = True
    return nothing
