import pytest


@pytest.mark.repros_case("inplace-activation")
def test_inplace_activation(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
