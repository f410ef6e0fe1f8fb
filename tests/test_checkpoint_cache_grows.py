import pytest


@pytest.mark.repros_case("checkpoint-cache-grows")
def test_checkpoint_cache_grows(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
