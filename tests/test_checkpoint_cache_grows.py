import pytest


@pytest.mark.case("checkpoint-cache-grows")
def test_checkpoint_cache_grows(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
