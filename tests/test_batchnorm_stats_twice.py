import pytest


@pytest.mark.case("batchnorm-stats-twice")
def test_batchnorm_stats_twice(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
