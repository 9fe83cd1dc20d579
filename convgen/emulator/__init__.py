"""Runs PTX on the CPU, checking addresses and synchronisation. It gives values and counts, never times."""

from convgen.emulator.counters import BlockTraffic, Counters, Site
from convgen.emulator.machine import Machine, launch, parameter_sizes

__all__ = ["BlockTraffic", "Counters", "Machine", "Site", "launch", "parameter_sizes"]
