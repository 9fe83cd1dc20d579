import pytest

from benchmarks.soak import trial


@pytest.mark.parametrize("seed", range(12))
def test_a_random_spec_agrees_with_the_oracle(seed):
    report = trial(seed)
    assert report.ok, str(report)
