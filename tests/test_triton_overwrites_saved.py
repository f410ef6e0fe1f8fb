import pytest


@pytest.mark.case("triton-overwrites-saved")
def test_triton_overwrites_saved(result, check_cause):
    assert result.outcome == result.expected, result.account()
    check_cause(blames=result.variant != "announced")
