"""A slice of benchmarks/deletions.py: the project's own kernels need every barrier that they have."""

import re

import pytest

from benchmarks.deletions import deletions
from benchmarks.families import SAMPLES


@pytest.mark.parametrize(
    ("name", "arch"), [("gemm_float16", "sm_80"), ("grouped_4", "sm_90"), ("reduce_block", "sm_75")]
)
def test_every_deletion_is_caught(name, arch):
    objections = deletions(next(sample for sample in SAMPLES if sample.name == name), [arch])
    assert objections
    assert [statement for statement, found in objections.items() if not found] == []
    assert not any(re.search("not supported|cannot read", found) for found in objections.values())
