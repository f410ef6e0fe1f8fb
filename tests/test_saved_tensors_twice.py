import pytest


@pytest.mark.repros_case("saved-tensors-twice")
def test_saved_tensors_twice(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
