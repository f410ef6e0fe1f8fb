import pytest


@pytest.mark.repros_case("find-unused-checkpoint")
def test_find_unused_checkpoint(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
