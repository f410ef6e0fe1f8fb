import pytest


@pytest.mark.repros_case("rank-skips-batch")
def test_rank_skips_batch(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
