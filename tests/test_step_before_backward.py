import pytest


@pytest.mark.case("step-before-backward")
def test_step_before_backward(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
