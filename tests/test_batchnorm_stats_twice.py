import pytest


@pytest.mark.repros_case("batchnorm-stats-twice")
def test_batchnorm_stats_twice(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
