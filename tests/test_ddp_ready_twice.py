import pytest


@pytest.mark.repros_case("ddp-ready-twice")
def test_ddp_ready_twice(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
