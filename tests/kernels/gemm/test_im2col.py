import pytest

from convgen.errors import SpecError
from tests.support import conv, lowered, spec_of


def test_the_workspace_holds_the_unrolled_matrix():
    program = lowered(spec_of([4, 64, 56, 56], conv(64, 3, padding=1, algorithm="im2col"))).program
    assert program.workspace_bytes(4) == 4 * 56 * 56 * 9 * 64 * 2
    assert len(list(program.launches)) == 2


def test_a_sample_that_unrolls_past_the_limit_is_declined():
    with pytest.raises(SpecError, match="one sample unrolls to"):
        lowered(spec_of([1, 256, 1024, 1024], conv(8, 3, algorithm="im2col")))
