import pytest

from tests.emulator.witnesses import WITNESSES


@pytest.mark.parametrize("name", WITNESSES)
def test_witness_gives_the_exact_answer(name):
    WITNESSES[name]()
