import pytest


@pytest.mark.repros_case("sqrt-of-zero")
def test_sqrt_of_zero(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
