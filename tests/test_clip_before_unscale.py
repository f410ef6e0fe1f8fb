import pytest


@pytest.mark.repros_case("clip-before-unscale")
def test_clip_before_unscale(repros_result, repros_check_cause):
    assert repros_result.outcome == repros_result.expected, repros_result.account()
    repros_check_cause()
