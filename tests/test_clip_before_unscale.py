import pytest


@pytest.mark.case("clip-before-unscale")
def test_clip_before_unscale(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause()
