"""Kernels against the oracle: the whole net on one batch, and then each kernel alone on probing inputs."""

from convgen.check.examination import examine
from convgen.check.report import GroupReport, Report
from convgen.check.sizes import sizes_to_try
from convgen.check.values import seeded_inputs
from convgen.check.whole_net import check, require_memory

__all__ = ["GroupReport", "Report", "check", "examine", "require_memory", "seeded_inputs", "sizes_to_try"]
