import pytest


@pytest.mark.repros_case("clamp-at-bound")
def test_clamp_at_bound(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
