import pytest


@pytest.mark.case("rank-skips-batch")
def test_rank_skips_batch(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
