import pytest


@pytest.mark.repros_case("ddp-unused-parameter")
def test_ddp_unused_parameter(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
