import pytest


@pytest.mark.repros_case("adapter-switched")
def test_adapter_switched(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
