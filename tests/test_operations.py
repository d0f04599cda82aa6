import pytest
from operations import OPERATIONS
from traced import assert_agrees


@pytest.mark.parametrize(("reach", "name"), OPERATIONS)
def test_operation_agrees_with_brute_force(reach, name):
    assert assert_agrees(OPERATIONS[reach, name], shape=(1, 4, 48))["reach"] == [reach]
