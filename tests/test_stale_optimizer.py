import pytest


@pytest.mark.repros_case("stale-optimizer")
def test_stale_optimizer(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
