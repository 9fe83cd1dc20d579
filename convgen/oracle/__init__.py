"""The NumPy oracle: what a graph computes, in float64, and how far a right kernel may be from that.

It reads the spec's graph before any pass, and does its own index arithmetic.
"""

# Importing a file of ops registers their rules.
from convgen.oracle import (  # noqa: F401
    detection,
    gradients,
    indexing,
    matmul,
    pooling,
    products,
    rearranging,
    reductions,
    resampling,
    sliding,
)
from convgen.oracle.comparison import Comparison, Expected, compare
from convgen.oracle.reductions import scales_and_shifts
from convgen.oracle.walk import evaluate, expect, rearranged

__all__ = ["Comparison", "Expected", "compare", "evaluate", "expect", "rearranged", "scales_and_shifts"]
