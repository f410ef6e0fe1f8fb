import pytest


@pytest.mark.repros_case("autocast-cache")
def test_autocast_cache(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
