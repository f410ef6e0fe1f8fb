import pytest


@pytest.mark.case("second-backward")
def test_second_backward(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
