import pytest


@pytest.mark.repros_case("optimizer-state-shared")
def test_optimizer_state_shared(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
