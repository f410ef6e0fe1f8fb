import pytest


@pytest.mark.case("stale-optimizer")
def test_stale_optimizer(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
