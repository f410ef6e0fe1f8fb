import pytest


@pytest.mark.case("autocast-cache")
def test_autocast_cache(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
