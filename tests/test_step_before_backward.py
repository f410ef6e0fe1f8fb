import pytest


@pytest.mark.repros_case("step-before-backward")
def test_step_before_backward(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
