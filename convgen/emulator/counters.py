"""What a launch counted. None of it is a time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

SECTOR = 32


class Site(NamedTuple):
    """One instruction in a kernel's text."""

    kernel: str
    opcode: str
    source_line: int  # 0 without line information
    ptx_line: int
    in_main_loop: bool  # the loop that does most of the kernel's multiplying


class BlockTraffic(NamedTuple):
    """The distinct sectors of global memory that one block touched, and the distinct bytes that it used."""

    block: int
    sectors_read: int
    bytes_read: int
    sectors_written: int
    bytes_written: int


@dataclass
class Counters:
    instructions: Counter[str] = field(default_factory=Counter)  # warp instructions, by whole opcode
    conflicts: Counter[Site] = field(default_factory=Counter)  # extra passes through shared memory's banks
    sectors_read: int = 0  # asked for by each warp instruction, summed, as if there were no cache
    sectors_written: int = 0
    traffic: list[BlockTraffic] = field(default_factory=list)  # only when the launch asks for it

    @property
    def bank_conflicts(self) -> int:
        return self.conflicts.total()

    @property
    def main_loop_bank_conflicts(self) -> int:
        return sum(count for site, count in self.conflicts.items() if site.in_main_loop)

    def count(self, opcode: str) -> int:
        """Warp instructions that start with these whole words, such as `mma` or `ld.global`."""
        return sum(count for name, count in self.instructions.items() if f"{name}.".startswith(f"{opcode}."))

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(
            self.instructions + other.instructions,
            self.conflicts + other.conflicts,
            self.sectors_read + other.sectors_read,
            self.sectors_written + other.sectors_written,
            self.traffic + other.traffic,
        )
