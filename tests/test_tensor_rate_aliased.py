import pytest


@pytest.mark.repros_case("tensor-rate-aliased")
def test_tensor_rate_aliased(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
