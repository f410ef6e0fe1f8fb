import pytest


@pytest.mark.repros_case("hook-attributes")
def test_hook_attributes(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
