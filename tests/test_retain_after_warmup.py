import pytest


@pytest.mark.repros_case("retain-after-warmup")
def test_retain_after_warmup(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
