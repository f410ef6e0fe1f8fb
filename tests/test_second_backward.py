import pytest


@pytest.mark.repros_case("second-backward")
def test_second_backward(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
